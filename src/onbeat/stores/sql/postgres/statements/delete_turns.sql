WITH deleted AS (
    DELETE FROM onbeat_turns WHERE id = ANY (string_to_array(%(ids)s, ',')::bigint[])
)
SELECT true
