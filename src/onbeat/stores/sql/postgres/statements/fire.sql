WITH busy AS MATERIALIZED (
    SELECT coalesce(jsonb_object_agg(name, true), '{{}}') AS jobs
    FROM json_array_elements_text(%(if_idle)s::json) AS name
    WHERE (
        SELECT true FROM onbeat_runs
        WHERE namespace = %(namespace)s AND job = name AND shards > 0 AND node IS NULL LIMIT 1
    ) OR (
        SELECT true FROM onbeat_runs
        WHERE namespace = %(namespace)s AND job = name AND node IS NOT NULL LIMIT 1
    )
), written AS (
    UPDATE onbeat_jobs SET
        cursor = CASE WHEN {is_busy} THEN cursor ELSE ({firing} -> 'cursor')::bigint END,
        wake_at = ({firing} ->> CASE WHEN {is_busy} THEN 'busy_wake_at' ELSE 'wake_at' END)::bigint,
        memo = CASE WHEN {is_busy} THEN memo ELSE coalesce({firing} ->> 'memo', memo) END,
        version = version + CASE WHEN {is_busy} OR {firing} ->> 'memo' IS NULL THEN 0 ELSE 1 END
    WHERE namespace = %(namespace)s AND key = ''
        AND name = ANY (ARRAY(SELECT jsonb_object_keys(%(firings)s::jsonb)))
        AND version = ({firing} -> 'version')::bigint
        AND cursor = ({firing} -> 'expected')::bigint
        AND (%(node)s::text IS NULL OR EXISTS ({live_node}))
        AND (NOT {is_busy} OR {firing} ->> 'busy_wake_at' IS NOT NULL)
    RETURNING name
), moved AS (
    SELECT name, {firing} AS firing FROM written WHERE NOT {is_busy}
), created AS MATERIALIZED (
    SELECT run.*, run.state = 'pending' AND most_live IS NOT NULL AND most_live <= (
        SELECT count(*) FROM onbeat_runs
        WHERE namespace = %(namespace)s AND job = run.job AND shard = run.shard
            AND shards > 0 AND node IS NULL
    ) + (
        SELECT count(*) FROM onbeat_runs
        WHERE namespace = %(namespace)s AND job = run.job AND shard = run.shard
            AND node IS NOT NULL
    ) AS blocked
    FROM moved,
        CAST(firing ->> 'most_live' AS integer) AS most_live,
        jsonb_populate_recordset({defaults}, firing -> 'runs') AS run
), added AS (
    INSERT INTO onbeat_runs ({columns})
    SELECT {columns} FROM created WHERE state = 'pending' AND NOT blocked
    RETURNING lane, ready_at
), recorded AS (
    INSERT INTO onbeat_history ({columns})
    SELECT {columns} FROM created WHERE state <> 'pending'
    UNION ALL
    SELECT {blocked_columns} FROM created WHERE blocked
)
SELECT json_build_array(
    ARRAY(SELECT name FROM moved),
    ARRAY(SELECT id FROM created WHERE blocked)
)::text, (SELECT count(pg_notify(%(channel)s, payload)) FROM ({wake_ups}) AS wake_ups)
