WITH ended AS (
    DELETE FROM onbeat_runs WHERE {held}
    RETURNING %(runs)s::jsonb -> id AS outcome
), recorded AS (
    INSERT INTO onbeat_history ({columns})
    SELECT {columns} FROM ended, jsonb_populate_record({defaults}, outcome)
    RETURNING id
)
SELECT to_json(ARRAY(SELECT id FROM recorded))::text
