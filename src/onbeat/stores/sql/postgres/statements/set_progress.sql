WITH updated AS (
    UPDATE onbeat_runs SET
        reason = %(runs)s::jsonb -> id ->> 'reason',
        progress = %(runs)s::jsonb -> id ->> 'progress',
        output = %(runs)s::jsonb -> id ->> 'output'
    WHERE id = ANY (ARRAY(SELECT jsonb_object_keys(%(runs)s::jsonb))) AND state = 'running'
        AND token = (%(runs)s::jsonb -> id -> 'token')::bigint
    RETURNING 1
)
SELECT count(*)::text FROM updated
