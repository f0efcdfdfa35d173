WITH RECURSIVE fronts AS (
    -- Hops from queue to queue along the index, so the cost does not grow with the backlog.
    (SELECT lane, ready_at FROM onbeat_runs
     WHERE namespace = %(namespace)s AND state = 'pending'
     ORDER BY lane, ready_at LIMIT 1)
    UNION ALL
    SELECT following.* FROM fronts, LATERAL (
        SELECT lane, ready_at FROM onbeat_runs
        WHERE namespace = %(namespace)s AND state = 'pending' AND lane > fronts.lane
        ORDER BY lane, ready_at LIMIT 1
    ) AS following WHERE fronts.lane < {first_partitioned}
), sizes AS (
    SELECT lane, ready_at AS first, counts.* FROM fronts, LATERAL (
        SELECT count(*) FILTER (WHERE ready_at <= (SELECT {now})) AS ready, count(*) AS pending
        FROM (
            SELECT ready_at FROM onbeat_runs
            WHERE namespace = %(namespace)s AND state = 'pending' AND lane = fronts.lane
            ORDER BY ready_at LIMIT %(cap)s
        ) AS front
    ) AS counts WHERE lane < {first_partitioned}
)
SELECT coalesce(json_agg(sizes ORDER BY lane), '[]')::text FROM sizes
