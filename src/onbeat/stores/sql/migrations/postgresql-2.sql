-- The runs of old nodes whose leases have run out are then reaped as usual.
UPDATE onbeat_nodes SET state = 'dead'
    WHERE state = 'alive' AND (SELECT version FROM onbeat_format) < 2
    AND seen + timeout <= {now};

-- From format 2, a node's details start with a space. So this fails while an old node is alive, and
-- afterwards an old node cannot join. Its name is all that either error says.
ALTER TABLE onbeat_nodes ADD CONSTRAINT stop_old_nodes_and_upgrade_onbeat_for_store_format_2
    CHECK (state <> 'alive' OR ascii(details) = 32);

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

CREATE TABLE IF NOT EXISTS onbeat_limits (
    namespace text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    "key" text COLLATE "C" NOT NULL,
    until bigint NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
);

CREATE TABLE IF NOT EXISTS onbeat_turns (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace text COLLATE "C" NOT NULL,
    lane text COLLATE "C" NOT NULL,
    "key" text COLLATE "C" NOT NULL,
    ready_at bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);

CREATE INDEX IF NOT EXISTS onbeat_turns_in_line ON onbeat_turns (namespace, lane, ready_at, id)
    WHERE lane <> '';

CREATE INDEX IF NOT EXISTS onbeat_turns_by_partition ON onbeat_turns ("key", lane, namespace);

CREATE INDEX IF NOT EXISTS onbeat_limits_by_end ON onbeat_limits (namespace, until)
    WHERE until >= 0;

CREATE INDEX IF NOT EXISTS onbeat_runs_expiring ON onbeat_runs (namespace, finished)
    WHERE finished IS NOT NULL AND node IS NULL;

CREATE INDEX IF NOT EXISTS onbeat_runs_partitioned ON onbeat_runs (namespace, job, ready_at)
    WHERE lane >= '~' AND node IS NULL;

-- Whoever may use the history may use the new tables, even if another account runs this.
DO $copy_grants$
    DECLARE
        added regclass;
        given record;
    BEGIN
        FOREACH added IN ARRAY ARRAY[
            'onbeat_history_blocks'::regclass, 'onbeat_limits'::regclass, 'onbeat_turns'::regclass
        ] LOOP
            FOR given IN
                SELECT privilege_type, grantee
                FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
                WHERE oid = 'onbeat_history'::regclass
            LOOP
                EXECUTE concat(
                    'GRANT ', given.privilege_type, ' ON ', added, ' TO ',
                    CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END
                );
            END LOOP;
            BEGIN
                EXECUTE concat('ALTER TABLE ', added, ' OWNER TO ', (
                    SELECT relowner::regrole FROM pg_class WHERE oid = 'onbeat_history'::regclass
                ));
            EXCEPTION WHEN insufficient_privilege THEN
                -- That owner may no longer create tables here, and the grants are enough for it.
                NULL;
            END;
        END LOOP;
    END $copy_grants$;
