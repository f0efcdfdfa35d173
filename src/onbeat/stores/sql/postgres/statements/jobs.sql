WITH RECURSIVE names AS (
    -- Hops from name to name along the primary key, over all of a task's schedules at once.
    (SELECT name FROM onbeat_jobs WHERE name > %(after)s ORDER BY name LIMIT 1)
    UNION ALL
    SELECT following.name FROM names, LATERAL (
        SELECT name FROM onbeat_jobs WHERE name > names.name ORDER BY name LIMIT 1
    ) AS following
), page AS (
    SELECT job.* FROM names, LATERAL (
        SELECT {job_fields} FROM onbeat_jobs
        WHERE name = names.name AND namespace = %(namespace)s AND key = '' LIMIT 1
    ) AS job
    LIMIT %(limit)s
)
SELECT coalesce(json_agg(page ORDER BY name), '[]')::text FROM page
