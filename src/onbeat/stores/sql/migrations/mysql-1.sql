-- Names must differ by case, accent and trailing space. MariaDB and MySQL each read their own
-- comment for the collation that does so. DDL commits at once here, so every step can be repeated.

CREATE TABLE IF NOT EXISTS onbeat_namespaces (
    name varchar(64) NOT NULL PRIMARY KEY,
    revision bigint NOT NULL,
    controls mediumtext NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_nodes (
    namespace varchar(64) NOT NULL,
    id varchar(300) NOT NULL,
    manifest varchar(64) NOT NULL,
    timeout bigint NOT NULL,
    details mediumtext NOT NULL,
    skew bigint NOT NULL,
    state varchar(16) NOT NULL,
    started bigint NOT NULL,
    seen bigint NOT NULL,
    PRIMARY KEY (namespace, id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_manifests (
    namespace varchar(64) NOT NULL,
    id varchar(64) NOT NULL,
    PRIMARY KEY (namespace, id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_declarations (
    namespace varchar(64) NOT NULL,
    manifest varchar(64) NOT NULL,
    job varchar(200) NOT NULL,
    definition mediumtext NOT NULL,
    PRIMARY KEY (namespace, manifest, job)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_jobs (
    namespace varchar(64) NOT NULL,
    name varchar(200) NOT NULL,
    plan mediumtext NOT NULL,
    version bigint NOT NULL,
    `cursor` bigint NOT NULL,
    wake_at bigint,
    memo mediumtext NOT NULL,
    `key` varchar(200) NOT NULL,
    payload mediumtext,
    schedule_of varchar(200) NOT NULL,
    PRIMARY KEY (namespace, name, `key`),
    KEY onbeat_jobs_waking (namespace, schedule_of, wake_at),
    KEY onbeat_jobs_listed (namespace, schedule_of, name)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_notes (
    namespace varchar(64) NOT NULL,
    topic varchar(255) NOT NULL,
    `key` varchar(255) NOT NULL,
    `text` mediumtext NOT NULL,
    PRIMARY KEY (namespace, topic, `key`)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_runs (
    namespace varchar(64) NOT NULL,
    id varchar(64) NOT NULL PRIMARY KEY,
    job varchar(200) NOT NULL,
    due bigint NOT NULL,
    lane varchar(300) NOT NULL,
    ready_at bigint NOT NULL,
    state varchar(16) NOT NULL,
    shard integer NOT NULL,
    shards integer NOT NULL,
    `key` varchar(200),
    failover boolean NOT NULL,
    attempt integer NOT NULL,
    deaths integer NOT NULL,
    token bigint NOT NULL,
    node varchar(300),
    started bigint,
    finished bigint,
    reason text,
    error mediumtext,
    windows bigint NOT NULL,
    failures integer NOT NULL,
    payload mediumtext,
    result mediumtext,
    dead_letter boolean NOT NULL,
    terms mediumtext,
    progress mediumtext,
    output mediumtext,
    cancel_reason text,
    KEY onbeat_runs_waiting (namespace, state, lane, ready_at),
    KEY onbeat_runs_held (namespace, node),
    KEY onbeat_runs_by_job (namespace, job, due, id),
    UNIQUE KEY onbeat_runs_by_key (namespace, job, `key`, state)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_history (
    namespace varchar(64) NOT NULL,
    id varchar(64) NOT NULL PRIMARY KEY,
    job varchar(200) NOT NULL,
    due bigint NOT NULL,
    lane varchar(300) NOT NULL,
    ready_at bigint NOT NULL,
    state varchar(16) NOT NULL,
    shard integer NOT NULL,
    shards integer NOT NULL,
    `key` varchar(200),
    failover boolean NOT NULL,
    attempt integer NOT NULL,
    deaths integer NOT NULL,
    token bigint NOT NULL,
    node varchar(300),
    started bigint,
    finished bigint,
    reason text,
    error mediumtext,
    windows bigint NOT NULL,
    failures integer NOT NULL,
    payload mediumtext,
    result mediumtext,
    dead_letter boolean NOT NULL,
    terms mediumtext,
    progress mediumtext,
    output mediumtext,
    cancel_reason text,
    KEY onbeat_history_by_job (namespace, job, state, due, id),
    KEY onbeat_history_by_state (namespace, state, due, id),
    KEY onbeat_history_by_age (namespace, dead_letter, finished)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_counters (
    namespace varchar(64) NOT NULL,
    name varchar(16) NOT NULL,
    value bigint NOT NULL,
    PRIMARY KEY (namespace, name)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;
