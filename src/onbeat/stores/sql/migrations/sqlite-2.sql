CREATE TABLE IF NOT EXISTS onbeat_history_blocks (
    namespace text NOT NULL,
    id_prefix text NOT NULL,
    first_id text NOT NULL,
    last_id text NOT NULL,
    job text NOT NULL,
    first_due integer NOT NULL,
    last_due integer NOT NULL,
    first_finished integer NOT NULL,
    last_finished integer NOT NULL,
    size integer NOT NULL,
    bytes integer NOT NULL,
    ids text NOT NULL,
    fields text NOT NULL,
    PRIMARY KEY (id_prefix, last_id)
);

CREATE INDEX IF NOT EXISTS onbeat_blocks_by_job
    ON onbeat_history_blocks (namespace, job, last_due, last_id) WHERE size > 0;

CREATE INDEX IF NOT EXISTS onbeat_blocks_by_due
    ON onbeat_history_blocks (namespace, last_due, last_id) WHERE bytes >= 0;

CREATE INDEX IF NOT EXISTS onbeat_blocks_by_age
    ON onbeat_history_blocks (namespace, first_finished, last_id) WHERE last_finished >= 0;

CREATE TABLE IF NOT EXISTS onbeat_wake_ups (
    namespace text NOT NULL,
    serial integer NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, serial)
) WITHOUT ROWID;

DELETE FROM onbeat_counters WHERE name <> 'token';
