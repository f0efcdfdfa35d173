-- The LIMIT keeps the look-ups from becoming a join, which would read all the namespace's entries.
SELECT entry.* FROM jsonb_array_elements(%(keys)s::jsonb) AS wanted, LATERAL (
    SELECT topic, key, until, text FROM onbeat_limits
    WHERE namespace = %(namespace)s AND topic = wanted ->> 0 AND key = wanted ->> 1 LIMIT 1
) AS entry
