-- The runs of old nodes whose leases have run out are then reaped as usual.
UPDATE onbeat_nodes SET state = 'dead'
    WHERE state = 'alive' AND (SELECT version FROM onbeat_format) < 2
    AND seen + timeout <= {now};

CREATE TRIGGER IF NOT EXISTS onbeat_waits_for_old_nodes BEFORE UPDATE ON onbeat_format
    WHEN OLD.version < 2 AND EXISTS (SELECT 1 FROM onbeat_nodes WHERE state = 'alive')
    BEGIN
        SELECT RAISE(ABORT, 'a node of an older onbeat is alive; stop every old node first');
    END;

-- From format 2, a node's details start with a space.
CREATE TRIGGER IF NOT EXISTS onbeat_refuses_old_nodes BEFORE INSERT ON onbeat_nodes
    WHEN NEW.state = 'alive' AND substr(NEW.details, 1, 1) <> ' '
        AND (SELECT version FROM onbeat_format) >= 2
    BEGIN
        SELECT RAISE(ABORT, 'the store is in format 2, which this node cannot use; upgrade onbeat');
    END;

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

CREATE TABLE IF NOT EXISTS onbeat_limits (
    namespace text NOT NULL,
    topic text NOT NULL,
    "key" text NOT NULL,
    until integer NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS onbeat_turns (
    id integer PRIMARY KEY,
    namespace text NOT NULL,
    lane text NOT NULL,
    "key" text NOT NULL,
    ready_at integer NOT NULL
);

CREATE INDEX IF NOT EXISTS onbeat_turns_in_line ON onbeat_turns (namespace, lane, ready_at, id)
    WHERE lane <> '';

CREATE INDEX IF NOT EXISTS onbeat_turns_by_partition ON onbeat_turns ("key", lane, namespace);

CREATE INDEX IF NOT EXISTS onbeat_limits_by_end ON onbeat_limits (namespace, until)
    WHERE until >= 0;

CREATE INDEX IF NOT EXISTS onbeat_runs_expiring ON onbeat_runs (namespace, finished)
    WHERE finished IS NOT NULL AND node IS NULL;

CREATE INDEX IF NOT EXISTS onbeat_runs_partitioned ON onbeat_runs (namespace, job, ready_at)
    WHERE lane >= '~' AND node IS NULL;

CREATE TABLE IF NOT EXISTS onbeat_wake_ups (
    namespace text NOT NULL,
    serial integer NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, serial)
) WITHOUT ROWID;

DELETE FROM onbeat_counters WHERE name <> 'token';
