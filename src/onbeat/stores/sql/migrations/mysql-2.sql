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
