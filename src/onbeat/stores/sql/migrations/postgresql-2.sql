-- A claim adds its runs to every index that they still belong in. So this one now has only the
-- pending runs, and the next one only the running.
DROP INDEX IF EXISTS onbeat_runs_by_job;

CREATE INDEX onbeat_runs_by_job ON onbeat_runs (namespace, job, due, id)
    WHERE shards > 0 AND node IS NULL;

DROP INDEX IF EXISTS onbeat_runs_held;

-- Without a column that a claim changes, each full page would set off a search for dead rows.
CREATE INDEX onbeat_runs_held ON onbeat_runs (namespace, job, token)
    WHERE node IS NOT NULL;

-- A claim writes a second version of each row. With room for it, no page has to be added or split.
ALTER TABLE onbeat_runs SET (fillfactor = 45);

ALTER INDEX onbeat_runs_pkey SET (fillfactor = 45);

CREATE TABLE IF NOT EXISTS onbeat_history_blocks (
    namespace text COLLATE "C" NOT NULL,
    id_prefix text COLLATE "C" NOT NULL,
    first_id text COLLATE "C" NOT NULL,
    last_id text COLLATE "C" NOT NULL,
    job text COLLATE "C" NOT NULL,
    first_due bigint NOT NULL,
    last_due bigint NOT NULL,
    first_finished bigint NOT NULL,
    last_finished bigint NOT NULL,
    size integer NOT NULL,
    bytes bigint NOT NULL,
    ids text COLLATE "C" NOT NULL,
    fields text NOT NULL,
    PRIMARY KEY (id_prefix, last_id)
);

-- To compress a block would cost more than all the rest of completing its runs.
ALTER TABLE onbeat_history_blocks ALTER ids SET STORAGE EXTERNAL, ALTER fields SET STORAGE EXTERNAL;

CREATE INDEX IF NOT EXISTS onbeat_blocks_by_job
    ON onbeat_history_blocks (namespace, job, last_due, last_id) WHERE size > 0;

CREATE INDEX IF NOT EXISTS onbeat_blocks_by_due
    ON onbeat_history_blocks (namespace, last_due, last_id) WHERE bytes >= 0;

CREATE INDEX IF NOT EXISTS onbeat_blocks_by_age
    ON onbeat_history_blocks (namespace, first_finished, last_id) WHERE last_finished >= 0;
