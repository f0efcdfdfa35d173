WITH queued AS (
    UPDATE onbeat_runs SET ({columns}) = (
        SELECT {columns} FROM jsonb_populate_record({defaults}, %(runs)s::jsonb -> onbeat_runs.id)
    )
    WHERE {held}
    RETURNING id
)
SELECT to_json(ARRAY(SELECT id FROM queued))::text,
    (SELECT pg_notify(%(channel)s, 'runs') FROM queued LIMIT 1)
