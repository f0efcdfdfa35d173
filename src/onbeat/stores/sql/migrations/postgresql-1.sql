-- Every secondary index has a condition, even where it always holds, which only the statements meant
-- for that index repeat. A planner that last saw a table empty takes all of its indexes for equally
-- good, and would otherwise read a whole one to find a single row. For the same reason, a column that
-- is searched for a list of values comes first: a later one may be used only as a filter.

CREATE TABLE IF NOT EXISTS onbeat_namespaces (
    name text COLLATE "C" NOT NULL PRIMARY KEY,
    revision bigint NOT NULL,
    controls text NOT NULL
);

CREATE TABLE IF NOT EXISTS onbeat_nodes (
    namespace text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    manifest text COLLATE "C" NOT NULL,
    timeout bigint NOT NULL,
    details text NOT NULL,
    skew bigint NOT NULL,
    state text COLLATE "C" NOT NULL,
    started bigint NOT NULL,
    seen bigint NOT NULL,
    PRIMARY KEY (namespace, id)
);

CREATE TABLE IF NOT EXISTS onbeat_manifests (
    namespace text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    PRIMARY KEY (namespace, id)
);

CREATE TABLE IF NOT EXISTS onbeat_declarations (
    namespace text COLLATE "C" NOT NULL,
    manifest text COLLATE "C" NOT NULL,
    job text COLLATE "C" NOT NULL,
    definition text NOT NULL,
    PRIMARY KEY (namespace, manifest, job)
);

CREATE TABLE IF NOT EXISTS onbeat_jobs (
    namespace text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    "plan" text NOT NULL,
    version bigint NOT NULL,
    "cursor" bigint NOT NULL,
    wake_at bigint,
    memo text NOT NULL,
    "key" text COLLATE "C" NOT NULL,
    payload text,
    schedule_of text COLLATE "C" NOT NULL,
    PRIMARY KEY (name, namespace, "key")
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);

CREATE INDEX IF NOT EXISTS onbeat_jobs_waking ON onbeat_jobs (namespace, schedule_of, wake_at)
    WHERE wake_at IS NOT NULL;

CREATE TABLE IF NOT EXISTS onbeat_notes (
    namespace text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    "key" text COLLATE "C" NOT NULL,
    "text" text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
);

CREATE TABLE IF NOT EXISTS onbeat_runs (
    namespace text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL PRIMARY KEY,
    job text COLLATE "C" NOT NULL,
    due bigint NOT NULL,
    lane text COLLATE "C" NOT NULL,
    ready_at bigint NOT NULL,
    state text COLLATE "C" NOT NULL,
    shard integer NOT NULL,
    shards integer NOT NULL,
    "key" text COLLATE "C",
    failover boolean NOT NULL,
    attempt integer NOT NULL,
    deaths integer NOT NULL,
    token bigint NOT NULL,
    node text COLLATE "C",
    started bigint,
    finished bigint,
    reason text,
    error text,
    windows bigint NOT NULL,
    failures integer NOT NULL,
    payload text,
    result text,
    dead_letter boolean NOT NULL,
    terms text,
    progress text,
    output text,
    cancel_reason text
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);

CREATE INDEX IF NOT EXISTS onbeat_runs_waiting ON onbeat_runs (namespace, lane, ready_at)
    WHERE state = 'pending';

CREATE INDEX IF NOT EXISTS onbeat_runs_held ON onbeat_runs (namespace, node)
    WHERE node IS NOT NULL;

CREATE INDEX IF NOT EXISTS onbeat_runs_by_job ON onbeat_runs (namespace, job, due, id)
    WHERE shards > 0;

-- A key has at most one pending run and one running run.
CREATE UNIQUE INDEX IF NOT EXISTS onbeat_runs_by_key ON onbeat_runs ("key", job, namespace, state)
    WHERE "key" IS NOT NULL;

CREATE TABLE IF NOT EXISTS onbeat_history (
    namespace text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL PRIMARY KEY,
    job text COLLATE "C" NOT NULL,
    due bigint NOT NULL,
    lane text COLLATE "C" NOT NULL,
    ready_at bigint NOT NULL,
    state text COLLATE "C" NOT NULL,
    shard integer NOT NULL,
    shards integer NOT NULL,
    "key" text COLLATE "C",
    failover boolean NOT NULL,
    attempt integer NOT NULL,
    deaths integer NOT NULL,
    token bigint NOT NULL,
    node text COLLATE "C",
    started bigint,
    finished bigint,
    reason text,
    error text,
    windows bigint NOT NULL,
    failures integer NOT NULL,
    payload text,
    result text,
    dead_letter boolean NOT NULL,
    terms text,
    progress text,
    output text,
    cancel_reason text
);

CREATE INDEX IF NOT EXISTS onbeat_history_by_job ON onbeat_history (namespace, job, state, due, id)
    WHERE shards > 0;

CREATE INDEX IF NOT EXISTS onbeat_history_by_state ON onbeat_history (namespace, state, due, id)
    WHERE windows > 0;

CREATE INDEX IF NOT EXISTS onbeat_history_by_age ON onbeat_history (namespace, dead_letter, finished)
    WHERE finished IS NOT NULL;

CREATE SEQUENCE IF NOT EXISTS onbeat_tokens;
