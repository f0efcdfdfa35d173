-- Every secondary index has a condition, even where it always holds, which only the statements meant
-- for that index repeat. A planner that last saw a table empty takes all of its indexes for equally
-- good, and would otherwise read a whole one to find a single row.

CREATE TABLE IF NOT EXISTS onbeat_namespaces (
    name text NOT NULL PRIMARY KEY,
    revision integer NOT NULL,
    controls text NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS onbeat_nodes (
    namespace text NOT NULL,
    id text NOT NULL,
    manifest text NOT NULL,
    timeout integer NOT NULL,
    details text NOT NULL,
    skew integer NOT NULL,
    state text NOT NULL,
    started integer NOT NULL,
    seen integer NOT NULL,
    PRIMARY KEY (namespace, id)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS onbeat_manifests (
    namespace text NOT NULL,
    id text NOT NULL,
    PRIMARY KEY (namespace, id)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS onbeat_declarations (
    namespace text NOT NULL,
    manifest text NOT NULL,
    job text NOT NULL,
    definition text NOT NULL,
    PRIMARY KEY (namespace, manifest, job)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS onbeat_jobs (
    namespace text NOT NULL,
    name text NOT NULL,
    "plan" text NOT NULL,
    version integer NOT NULL,
    "cursor" integer NOT NULL,
    wake_at integer,
    memo text NOT NULL,
    "key" text NOT NULL,
    payload text,
    schedule_of text NOT NULL,
    PRIMARY KEY (namespace, name, "key")
);

CREATE INDEX IF NOT EXISTS onbeat_jobs_waking ON onbeat_jobs (namespace, schedule_of, wake_at)
    WHERE wake_at IS NOT NULL;

-- The exception: every statement that it could serve has a better index, or is meant for this one.
CREATE INDEX IF NOT EXISTS onbeat_jobs_listed ON onbeat_jobs (namespace, schedule_of, name);

CREATE TABLE IF NOT EXISTS onbeat_notes (
    namespace text NOT NULL,
    topic text NOT NULL,
    "key" text NOT NULL,
    "text" text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
);

CREATE TABLE IF NOT EXISTS onbeat_runs (
    namespace text NOT NULL,
    id text NOT NULL PRIMARY KEY,
    job text NOT NULL,
    due integer NOT NULL,
    lane text NOT NULL,
    ready_at integer NOT NULL,
    state text NOT NULL,
    shard integer NOT NULL,
    shards integer NOT NULL,
    "key" text,
    failover boolean NOT NULL,
    attempt integer NOT NULL,
    deaths integer NOT NULL,
    token integer NOT NULL,
    node text,
    started integer,
    finished integer,
    reason text,
    error text,
    windows integer NOT NULL,
    failures integer NOT NULL,
    payload text,
    result text,
    dead_letter boolean NOT NULL,
    terms text,
    progress text,
    output text,
    cancel_reason text
);

CREATE INDEX IF NOT EXISTS onbeat_runs_waiting ON onbeat_runs (namespace, lane, ready_at)
    WHERE state = 'pending';

CREATE INDEX IF NOT EXISTS onbeat_runs_held ON onbeat_runs (namespace, node)
    WHERE node IS NOT NULL;

CREATE INDEX IF NOT EXISTS onbeat_runs_by_job ON onbeat_runs (namespace, job, due, id)
    WHERE shards > 0;

-- A key has at most one pending run and one running run.
CREATE UNIQUE INDEX IF NOT EXISTS onbeat_runs_by_key ON onbeat_runs (namespace, job, "key", state)
    WHERE "key" IS NOT NULL;

CREATE TABLE IF NOT EXISTS onbeat_history (
    namespace text NOT NULL,
    id text NOT NULL PRIMARY KEY,
    job text NOT NULL,
    due integer NOT NULL,
    lane text NOT NULL,
    ready_at integer NOT NULL,
    state text NOT NULL,
    shard integer NOT NULL,
    shards integer NOT NULL,
    "key" text,
    failover boolean NOT NULL,
    attempt integer NOT NULL,
    deaths integer NOT NULL,
    token integer NOT NULL,
    node text,
    started integer,
    finished integer,
    reason text,
    error text,
    windows integer NOT NULL,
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

CREATE TABLE IF NOT EXISTS onbeat_counters (
    namespace text NOT NULL,
    name text NOT NULL,
    value integer NOT NULL,
    PRIMARY KEY (namespace, name)
) WITHOUT ROWID;
