WITH deleted AS (
    DELETE FROM onbeat_history WHERE id = ANY (ARRAY(
        SELECT excess.id
        FROM json_to_recordset(%(groups)s::json) AS asked (job text, state text),
        LATERAL (
            SELECT id FROM onbeat_history
            WHERE namespace = %(namespace)s AND job = asked.job AND state = asked.state
                AND shards > 0
            ORDER BY due DESC, id DESC OFFSET %(keep)s
        ) AS excess
        LIMIT %(limit)s
    ))
    RETURNING 1
)
SELECT count(*)::text FROM deleted
