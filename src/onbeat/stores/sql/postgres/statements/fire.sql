WITH moved AS (
    UPDATE onbeat_jobs SET
        cursor = (%(firings)s::jsonb -> name -> 'cursor')::bigint,
        wake_at = (%(firings)s::jsonb -> name ->> 'wake_at')::bigint
    WHERE namespace = %(namespace)s
        AND name = ANY (ARRAY(SELECT jsonb_object_keys(%(firings)s::jsonb)))
        AND version = (%(firings)s::jsonb -> name -> 'version')::bigint
        AND cursor = (%(firings)s::jsonb -> name -> 'expected')::bigint
        AND EXISTS ({live_node})
        AND (NOT (%(firings)s::jsonb -> name -> 'only_if_idle')::boolean OR (
            SELECT true FROM onbeat_runs
            WHERE namespace = %(namespace)s AND job = onbeat_jobs.name AND shards > 0 LIMIT 1
        ) IS NULL)
    RETURNING name, %(firings)s::jsonb -> name AS firing
), created AS MATERIALIZED (
    SELECT run.*, run.state = 'pending' AND most_live IS NOT NULL AND most_live <= (
        SELECT count(*) FROM onbeat_runs
        WHERE namespace = %(namespace)s AND job = run.job AND shard = run.shard AND shards > 0
    ) AS blocked
    FROM moved,
        CAST(firing ->> 'most_live' AS integer) AS most_live,
        jsonb_populate_recordset({defaults}, firing -> 'runs') AS run
), queued AS (
    INSERT INTO onbeat_runs ({columns})
    SELECT {columns} FROM created WHERE state = 'pending' AND NOT blocked
    RETURNING 1
), recorded AS (
    INSERT INTO onbeat_history ({columns})
    SELECT {columns} FROM created WHERE state <> 'pending'
    UNION ALL
    SELECT {blocked_columns} FROM created WHERE blocked
)
SELECT json_build_object(
    'jobs', ARRAY(SELECT name FROM moved),
    'blocked', ARRAY(SELECT id FROM created WHERE blocked)
)::text, (SELECT pg_notify(%(channel)s, 'runs') FROM queued LIMIT 1)
