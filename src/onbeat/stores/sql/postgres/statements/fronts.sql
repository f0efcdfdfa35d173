SELECT wanted.number, front.*
FROM jsonb_array_elements(%(ranges)s::jsonb) WITH ORDINALITY AS wanted (names, number), LATERAL (
    SELECT id, job, lane, ready_at, key FROM onbeat_runs
    WHERE namespace = %(namespace)s AND state = 'pending'
        AND lane >= names ->> 0 AND lane < names ->> 1
    ORDER BY lane, ready_at LIMIT %(count)s
) AS front
