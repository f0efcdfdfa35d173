WITH given AS MATERIALIZED (
    SELECT key AS id, value::bigint AS token FROM json_each_text(%(tokens)s::json)
), ended AS (
    DELETE FROM onbeat_runs
    -- IS TRUE keeps the test from becoming a join.
    WHERE id = ANY (ARRAY(SELECT id FROM given)) AND ((id, token) IN (TABLE given)) IS TRUE
        AND state = 'running'
    RETURNING id
), refused AS MATERIALIZED (
    SELECT id FROM given
    WHERE (SELECT count(*) FROM ended) < (SELECT count(*) FROM given) AND id NOT IN (TABLE ended)
), blocks AS (
    SELECT * FROM json_populate_recordset(NULL::onbeat_history_blocks, %(blocks)s::json)
), packed AS (
    INSERT INTO onbeat_history_blocks (namespace, {block_fields})
    SELECT %(namespace)s, {block_fields} FROM blocks WHERE NOT EXISTS (TABLE refused)
), outcomes (outcome) AS (
    SELECT jsonb_array_elements(%(runs)s::jsonb)
    UNION ALL
    -- A block must hold no refused run, so then all the others get a row each.
    SELECT jsonb_build_object('id', run.id) || (
        SELECT jsonb_object_agg(key, CASE jsonb_typeof(value)
            WHEN 'array' THEN value -> (run.number::integer - 1) ELSE value
        END) FROM jsonb_each(block.fields)
    )
    FROM (SELECT ids::jsonb, fields::jsonb FROM blocks WHERE EXISTS (TABLE refused) OFFSET 0) AS block,
        jsonb_array_elements_text(block.ids) WITH ORDINALITY AS run (id, number)
), recorded AS (
    INSERT INTO onbeat_history ({columns})
    SELECT {columns} FROM outcomes, jsonb_populate_record({defaults}, outcome)
    WHERE id NOT IN (TABLE refused)
)
SELECT to_json(ARRAY(TABLE refused))::text
