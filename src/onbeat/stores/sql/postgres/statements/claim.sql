WITH RECURSIVE claim AS MATERIALIZED (
    SELECT nextval('onbeat_tokens') AS token
), claimed AS (
    UPDATE onbeat_runs SET
        state = 'running', node = %(node)s, started = {now}, attempt = attempt + 1,
        token = (TABLE claim)
    -- A row that has changed since this statement began has a new place, and waits for the next.
    WHERE ctid = ANY (ARRAY(
        SELECT picked.place
        FROM json_to_recordset(%(requests)s::json)
            AS request (lane text, "limit" integer, job text, aliases text[], since bigint),
        LATERAL (SELECT ({declaration} AND job = request.job) OFFSET 0) AS own (is_declared),
        LATERAL (
            SELECT ctid AS place FROM onbeat_runs r
            WHERE namespace = %(namespace)s AND state = 'pending'
                AND lane = request.lane AND ready_at BETWEEN request.since AND {now}
                AND CASE WHEN r.job = request.job THEN own.is_declared
                    ELSE ({declaration} AND job = r.job) END
                AND (key IS NULL OR (
                    SELECT true FROM onbeat_runs
                    WHERE namespace = %(namespace)s AND job = r.job AND key = r.key
                        AND state = 'running'
                ) IS NULL)
                -- The lock makes a reaper wait for this claim, or this claim see the node ended.
                AND EXISTS ({live_node} FOR SHARE)
            ORDER BY ready_at LIMIT CASE WHEN EXISTS (
                SELECT FROM onbeat_limits
                WHERE namespace = %(namespace)s AND topic = {held_tasks}
                    -- The sum keeps the query planner from the index of all entries by time.
                    AND key = ANY (request.aliases || request.job) AND until + 0 > {now}
            ) THEN 0 ELSE request."limit" END
            FOR UPDATE SKIP LOCKED
        ) AS picked
    ))
    -- Most runs have the defaults in their other columns, and each column costs to send.
    RETURNING id, job, due, lane, ready_at, failover, CASE WHEN {is_usual} THEN payload END, terms,
        CASE WHEN NOT {is_usual} THEN to_json(onbeat_runs.*)::text END
), fronts AS (
    -- Hops from queue to queue along the index, so the cost does not grow with the backlog.
    (SELECT lane, ready_at FROM onbeat_runs
     WHERE namespace = %(namespace)s AND state = 'pending' AND %(survey)s::boolean
     ORDER BY lane, ready_at LIMIT 1)
    UNION ALL
    SELECT following.* FROM fronts, LATERAL (
        SELECT lane, ready_at FROM onbeat_runs
        WHERE namespace = %(namespace)s AND state = 'pending' AND lane > fronts.lane
        ORDER BY lane, ready_at LIMIT 1
    ) AS following WHERE fronts.lane < {first_partitioned}
), asked AS (
    SELECT front.* FROM json_each_text(%(starts)s::json) AS start (lane, since), LATERAL (
        SELECT lane, ready_at FROM onbeat_runs
        WHERE namespace = %(namespace)s AND state = 'pending'
            AND lane = start.lane AND ready_at >= start.since::bigint
        ORDER BY ready_at LIMIT 1
    ) AS front
), heads AS (
    SELECT lane, ready_at AS first, CASE WHEN ready_at > {now} THEN ready_at ELSE (
        SELECT ready_at FROM onbeat_runs
        WHERE namespace = %(namespace)s AND state = 'pending'
            AND lane = head.lane AND ready_at > {now}
        ORDER BY ready_at LIMIT 1
    ) END AS upcoming
    FROM (TABLE fronts UNION ALL TABLE asked) AS head
)
-- The first row has the rest of the answer, and the others a run each.
SELECT json_build_object(
    'now', {now},
    'runs', '[]'::json,
    'heads', coalesce((SELECT json_agg(heads ORDER BY lane) FROM heads), '[]')
)::text, NULL, (SELECT (TABLE claim) FROM claimed LIMIT 1), NULL, NULL, NULL, NULL, NULL, NULL
UNION ALL
TABLE claimed
