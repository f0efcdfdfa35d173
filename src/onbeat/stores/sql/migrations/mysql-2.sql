-- The runs of old nodes whose leases have run out are then reaped as usual.
UPDATE onbeat_nodes SET state = 'dead'
    WHERE state = 'alive' AND (SELECT version FROM onbeat_format) < 2
    AND seen + timeout <= {now};

-- From format 2, a node's details start with a space. So this fails while an old node is alive, and
-- afterwards an old node cannot join. Its name is all that either error says.
-- MySQL has no IF NOT EXISTS for a constraint.
SET @onbeat_statement = IF(
    EXISTS (
        SELECT 1 FROM information_schema.table_constraints
        WHERE table_schema = DATABASE() AND table_name = 'onbeat_nodes'
            AND constraint_name = 'stop_old_nodes_and_upgrade_onbeat_for_store_format_2'
    ),
    'DO 0',
    'ALTER TABLE onbeat_nodes ADD CONSTRAINT stop_old_nodes_and_upgrade_onbeat_for_store_format_2
        CHECK (state <> ''alive'' OR ASCII(details) = 32)'
);

PREPARE onbeat_shut_out_old_nodes FROM @onbeat_statement;

EXECUTE onbeat_shut_out_old_nodes;

DEALLOCATE PREPARE onbeat_shut_out_old_nodes;

CREATE TABLE IF NOT EXISTS onbeat_history_blocks (
    namespace varchar(64) NOT NULL,
    id_prefix varchar(64) NOT NULL,
    first_id varchar(64) NOT NULL,
    last_id varchar(64) NOT NULL,
    job varchar(200) NOT NULL,
    first_due bigint NOT NULL,
    last_due bigint NOT NULL,
    first_finished bigint NOT NULL,
    last_finished bigint NOT NULL,
    size integer NOT NULL,
    bytes bigint NOT NULL,
    ids mediumtext NOT NULL,
    fields mediumtext NOT NULL,
    PRIMARY KEY (id_prefix, last_id),
    KEY onbeat_blocks_by_job (namespace, job, last_due, last_id),
    KEY onbeat_blocks_by_due (namespace, last_due, last_id),
    KEY onbeat_blocks_by_age (namespace, first_finished, last_id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_limits (
    namespace varchar(64) NOT NULL,
    topic varchar(220) NOT NULL,
    `key` varchar(200) NOT NULL,
    until bigint NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, topic, `key`),
    KEY onbeat_limits_by_end (namespace, until)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS onbeat_turns (
    id bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
    namespace varchar(64) NOT NULL,
    lane varchar(300) NOT NULL,
    `key` varchar(200) NOT NULL,
    ready_at bigint NOT NULL,
    KEY onbeat_turns_in_line (namespace, lane, ready_at, id),
    KEY onbeat_turns_by_partition (`key`, lane, namespace)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE /*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */;

-- The queue of a partition has a longer name.
ALTER TABLE onbeat_history MODIFY lane varchar(640) NOT NULL;

ALTER TABLE onbeat_runs MODIFY lane varchar(640) NOT NULL;

SET @onbeat_statement = IF(
    EXISTS (
        SELECT 1 FROM information_schema.statistics
        WHERE table_schema = DATABASE() AND table_name = 'onbeat_runs'
            AND index_name = 'onbeat_runs_expiring'
    ),
    'DO 0',
    'ALTER TABLE onbeat_runs ADD KEY onbeat_runs_expiring (namespace, finished)'
);

PREPARE onbeat_index_expiry FROM @onbeat_statement;

EXECUTE onbeat_index_expiry;

DEALLOCATE PREPARE onbeat_index_expiry;
