-- Long lists come as lines of text, which cost less to read than JSON.
WITH given AS MATERIALIZED (
    SELECT unnest(string_to_array(%(ids)s, E'\n')) AS id,
        unnest(string_to_array(%(tokens)s, E'\n')::bigint[]) AS token
), ended_by_claim AS (
    -- The runs of the largest claim are found by one search of an index, instead of one each.
    -- Given lists of claims, the planner would read the whole index, and all its dead rows.
    DELETE FROM onbeat_runs
    WHERE %(claim_job)s <> '' AND namespace = %(namespace)s AND node IS NOT NULL
        AND job = %(claim_job)s AND token = %(claim_token)s::bigint
        -- IS TRUE keeps the test from becoming a join.
        AND ((id, token) IN (TABLE given)) IS TRUE
    RETURNING id
), ended_by_id AS (
    DELETE FROM onbeat_runs
    WHERE id = ANY (string_to_array(%(other_ids)s, E'\n')) AND state = 'running'
        AND ((id, token) IN (TABLE given)) IS TRUE
    RETURNING id
), ended AS NOT MATERIALIZED (
    TABLE ended_by_claim UNION ALL TABLE ended_by_id
), refused AS MATERIALIZED (
    SELECT id FROM given
    WHERE (SELECT count(*) FROM ended) < %(count)s AND id NOT IN (TABLE ended)
), blocks AS (
    SELECT {block_bounds}, large.ids, large.fields
    FROM ROWS FROM (
        json_array_elements(%(blocks)s::json),
        unnest(string_to_array(%(block_ids)s, E'\n')),
        unnest(string_to_array(%(block_fields)s, E'\n'))
    ) AS large (bounds, ids, fields), json_populate_record(NULL::onbeat_history_blocks, bounds)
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
