WITH earliest AS MATERIALIZED (
    SELECT wake_at FROM onbeat_jobs j
    WHERE namespace = %(namespace)s AND wake_at IS NOT NULL
        AND EXISTS ({live_node})
        AND ({declaration} AND job = j.name)
    ORDER BY wake_at LIMIT 1
), taken AS (
    UPDATE onbeat_jobs SET wake_at = {now} + %(hold)s
    WHERE namespace = %(namespace)s AND name = ANY (ARRAY(
        SELECT name FROM onbeat_jobs j
        WHERE namespace = %(namespace)s
            AND wake_at BETWEEN (SELECT wake_at FROM earliest) AND {now}
            AND ({declaration} AND job = j.name)
        ORDER BY wake_at LIMIT %(limit)s
        FOR UPDATE SKIP LOCKED
    ))
    RETURNING name, plan, version, cursor, wake_at
)
SELECT json_build_object(
    'now', {now},
    'jobs', coalesce((SELECT json_agg(taken) FROM taken), '[]'),
    'earliest', (SELECT wake_at FROM earliest)
)::text
