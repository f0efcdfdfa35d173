-- One search for each job, so that it passes none of the other jobs' dead rows.
SELECT wanted.job, (
    SELECT count(*) FROM onbeat_runs
    WHERE namespace = %(namespace)s AND job = wanted.job AND node IS NOT NULL
) FROM json_array_elements_text(%(jobs)s::json) AS wanted (job)
