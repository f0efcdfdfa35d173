WITH RECURSIVE first_job AS MATERIALIZED (
    SELECT wake_at FROM onbeat_jobs j
    WHERE namespace = %(namespace)s AND schedule_of = '' AND wake_at IS NOT NULL
        AND EXISTS ({live_node})
        AND ({declaration} AND job = j.name)
    ORDER BY wake_at LIMIT 1
), tasks AS (
    -- Hops from task to task along the index, so the cost does not grow with their schedules.
    (SELECT schedule_of, wake_at FROM onbeat_jobs
     WHERE namespace = %(namespace)s AND schedule_of > '' AND wake_at IS NOT NULL
     ORDER BY schedule_of, wake_at LIMIT 1)
    UNION ALL
    SELECT following.* FROM tasks, LATERAL (
        SELECT schedule_of, wake_at FROM onbeat_jobs
        WHERE namespace = %(namespace)s AND schedule_of > tasks.schedule_of AND wake_at IS NOT NULL
        ORDER BY schedule_of, wake_at LIMIT 1
    ) AS following
), fronts AS MATERIALIZED (
    SELECT * FROM tasks WHERE EXISTS ({live_node}) AND ({declaration} AND job = tasks.schedule_of)
), due_jobs AS (
    SELECT ctid AS place, wake_at FROM onbeat_jobs j
    WHERE namespace = %(namespace)s AND schedule_of = ''
        AND wake_at BETWEEN (SELECT wake_at FROM first_job) AND {now}
        AND ({declaration} AND job = j.name)
    ORDER BY wake_at LIMIT %(limit)s
    FOR UPDATE SKIP LOCKED
), candidates AS MATERIALIZED (
    -- Not locked yet, since most will not be taken. The spares stand in for another planner's.
    SELECT due.* FROM fronts, LATERAL (
        SELECT ctid AS place, wake_at FROM onbeat_jobs
        WHERE namespace = %(namespace)s AND schedule_of = fronts.schedule_of
            AND wake_at BETWEEN fronts.wake_at AND {now}
        ORDER BY wake_at LIMIT 3 * %(limit)s::bigint
    ) AS due
    ORDER BY wake_at
), due_schedules AS (
    SELECT candidates.* FROM candidates, LATERAL (
        SELECT FROM onbeat_jobs WHERE ctid = place FOR UPDATE SKIP LOCKED
    ) AS locked
    LIMIT %(limit)s
), taken AS (
    -- A row that has changed since this statement began has a new place, and waits for the next.
    UPDATE onbeat_jobs SET wake_at = {now} + %(hold)s
    WHERE ctid = ANY (ARRAY(
        SELECT place FROM (TABLE due_jobs UNION ALL TABLE due_schedules) AS due
        ORDER BY wake_at LIMIT %(limit)s
    ))
    RETURNING {job_fields}
)
SELECT json_build_object(
    'now', {now},
    'jobs', coalesce((SELECT json_agg(taken) FROM taken), '[]'),
    'earliest', least((SELECT wake_at FROM first_job), (SELECT min(wake_at) FROM fronts))
)::text,
-- A hold that a crash loses does no harm, so a window need not wait for the disk twice.
set_config('synchronous_commit', 'off', true)
