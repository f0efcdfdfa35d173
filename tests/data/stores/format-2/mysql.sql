
/*!40101 SET @OLD_CHARACTER_SET_CLIENT=@@CHARACTER_SET_CLIENT */;
/*!40101 SET @OLD_CHARACTER_SET_RESULTS=@@CHARACTER_SET_RESULTS */;
/*!40101 SET @OLD_COLLATION_CONNECTION=@@COLLATION_CONNECTION */;
/*!40101 SET NAMES utf8mb4 */;
/*!40103 SET @OLD_TIME_ZONE=@@TIME_ZONE */;
/*!40103 SET TIME_ZONE='+00:00' */;
/*!40014 SET @OLD_UNIQUE_CHECKS=@@UNIQUE_CHECKS, UNIQUE_CHECKS=0 */;
/*!40014 SET @OLD_FOREIGN_KEY_CHECKS=@@FOREIGN_KEY_CHECKS, FOREIGN_KEY_CHECKS=0 */;
/*!40101 SET @OLD_SQL_MODE=@@SQL_MODE, SQL_MODE='NO_AUTO_VALUE_ON_ZERO' */;
/*!40111 SET @OLD_SQL_NOTES=@@SQL_NOTES, SQL_NOTES=0 */;
DROP TABLE IF EXISTS `onbeat_counters`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_counters` (
  `namespace` varchar(64) NOT NULL,
  `name` varchar(16) NOT NULL,
  `value` bigint(20) NOT NULL,
  PRIMARY KEY (`namespace`,`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_counters` DISABLE KEYS */;
INSERT INTO `onbeat_counters` VALUES ('bank','token',5);
INSERT INTO `onbeat_counters` VALUES ('shop','token',19);
/*!40000 ALTER TABLE `onbeat_counters` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_declarations`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_declarations` (
  `namespace` varchar(64) NOT NULL,
  `manifest` varchar(64) NOT NULL,
  `job` varchar(200) NOT NULL,
  `definition` mediumtext NOT NULL,
  PRIMARY KEY (`namespace`,`manifest`,`job`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_declarations` DISABLE KEYS */;
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','early','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"jitter\":2000}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','fetch','{\"schedule\":{},\"failover\":true,\"parameters\":[]}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','late','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"retries\":1,\"backoff\":40000,\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','onboard','{\"schedule\":{},\"failover\":true,\"parameters\":[],\"keep_logs\":true}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','orders','{\"schedule\":{\"dialect\":\"celery\",\"expression\":\"0 0 1-7 * mon\",\"kind\":\"cron\",\"timezone\":\"UTC\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','plain','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"label\",true]]}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','post','{\"schedule\":{},\"failover\":true,\"retries\":1,\"backoff\":90000,\"parameters\":[[\"account\",true],[\"cents\",true]],\"partition\":\"{account}\",\"ordered\":true}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','reconcile','{\"schedule\":{\"kind\":\"none\"},\"grace\":60000,\"after\":[\"early\",\"late\"]}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','square','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"number\",true]]}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','sync','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"account\",true]],\"rate\":[2,100000],\"partition\":\"{account}\"}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','tell','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"run_id\",true]]}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','total','{\"schedule\":{},\"failover\":true,\"parameters\":[]}');
INSERT INTO `onbeat_declarations` VALUES ('bank','296069743103f7ea','wire','{\"schedule\":{},\"parameters\":[],\"on_failure\":\"tell\",\"keep_logs\":true}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','charge','{\"schedule\":{},\"failover\":true,\"retries\":1,\"backoff\":40000,\"parameters\":[[\"order\",true],[\"card\",false]]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','double','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"number\",true]]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','downstream','{\"schedule\":{\"kind\":\"none\"},\"grace\":60000,\"after\":\"sharded\"}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','everywhere','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":\"per-node\"}}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','export','{\"schedule\":{},\"failover\":true,\"parameters\":[]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','fragile','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','grouped','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"grouped\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','monthly','{\"schedule\":{\"kind\":\"calendar\",\"months\":1,\"start_ms\":1893974400000,\"timezone\":\"UTC\"},\"grace\":60000,\"aliases\":[\"old name\"]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','mornings','{\"schedule\":{\"between\":[\"00:00\",\"12:00\"],\"interval_ms\":60000,\"kind\":\"daily\",\"timezone\":\"UTC\",\"weekdays\":\"MON-SUN\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','nightly','{\"schedule\":{\"dialect\":\"unix\",\"expression\":\"0 3 * * *\",\"kind\":\"cron\",\"timezone\":\"UTC\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','old name','{\"schedule\":{},\"alias_of\":\"monthly\"}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','overridden','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"overridden\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','paced','{\"schedule\":{\"interval_ms\":25000,\"kind\":\"every\",\"mode\":\"after-finish\",\"times\":4},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','paused','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"paused\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','quartz','{\"schedule\":{\"dialect\":\"spring\",\"exclude\":[{\"kind\":\"any\",\"parts\":[{\"kind\":\"dates\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"2030-12-25\"]},{\"kind\":\"weekdays\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"SUN\"]}]}],\"expression\":\"0/30 * * ? * MON\",\"kind\":\"cron\",\"timezone\":\"Asia/Tokyo\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','remind','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"customer\",true]]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','resumable','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"failover\":true,\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','sharded','{\"schedule\":{\"interval_ms\":30000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":[\"{\\\"region\\\":\\\"eu\\\"}\",\"{\\\"region\\\":\\\"us\\\"}\"],\"prefer\":{\"zone\":[\"a\"]}},\"hooks\":[\"after\"]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','tick','{\"schedule\":{\"interval_ms\":20000,\"kind\":\"every\",\"mode\":\"grid\"},\"missed\":\"all\",\"group\":\"clock\",\"description\":\"é🕗\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','46245469018f76dd','twice','{\"schedule\":{\"kind\":\"union\",\"parts\":[{\"instant_ms\":1893974405000,\"kind\":\"at\"},{\"instant_ms\":1893974495000,\"kind\":\"at\"}]},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','stored-287536ac3d521b22','backup','{\"table\":{\"command\":\"true\",\"env\":{\"MODE\":\"full\"},\"every\":\"1m\"},\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"stored\\\":\\\"024ea7dd5e875432\\\",\\\"command\\\":\\\"true\\\"}\"}');
/*!40000 ALTER TABLE `onbeat_declarations` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_format`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_format` (
  `id` int(11) NOT NULL,
  `version` int(11) NOT NULL,
  `oldest_reader` int(11) NOT NULL,
  PRIMARY KEY (`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_format` DISABLE KEYS */;
INSERT INTO `onbeat_format` VALUES (1,2,2);
/*!40000 ALTER TABLE `onbeat_format` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_history`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_history` (
  `namespace` varchar(64) NOT NULL,
  `id` varchar(64) NOT NULL,
  `job` varchar(200) NOT NULL,
  `due` bigint(20) NOT NULL,
  `lane` varchar(640) NOT NULL,
  `ready_at` bigint(20) NOT NULL,
  `state` varchar(16) NOT NULL,
  `shard` int(11) NOT NULL,
  `shards` int(11) NOT NULL,
  `key` varchar(200) DEFAULT NULL,
  `failover` tinyint(1) NOT NULL,
  `attempt` int(11) NOT NULL,
  `deaths` int(11) NOT NULL,
  `token` bigint(20) NOT NULL,
  `node` varchar(300) DEFAULT NULL,
  `started` bigint(20) DEFAULT NULL,
  `finished` bigint(20) DEFAULT NULL,
  `reason` text DEFAULT NULL,
  `error` mediumtext DEFAULT NULL,
  `windows` bigint(20) NOT NULL,
  `failures` int(11) NOT NULL,
  `payload` mediumtext DEFAULT NULL,
  `result` mediumtext DEFAULT NULL,
  `dead_letter` tinyint(1) NOT NULL,
  `terms` mediumtext DEFAULT NULL,
  `progress` mediumtext DEFAULT NULL,
  `output` mediumtext DEFAULT NULL,
  `cancel_reason` text DEFAULT NULL,
  PRIMARY KEY (`id`),
  KEY `onbeat_history_by_job` (`namespace`,`job`,`state`,`due`,`id`),
  KEY `onbeat_history_by_state` (`namespace`,`state`,`due`,`id`),
  KEY `onbeat_history_by_age` (`namespace`,`dead_letter`,`finished`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_history` DISABLE KEYS */;
INSERT INTO `onbeat_history` VALUES ('shop','1a2d04fd14b2291ce5097f94b6c51','charge',1893974400000,'task/0/0/light/=charge',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/f63fdeadc5',1893974400200,1893974400200,NULL,NULL,1,0,'{\"order\":1}','{\"charged\":1}',0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1a2d04fd14c48631d3b2d52089b01','charge',1893974400000,'task/0/0/light/=charge',1893974440200,'failed',0,1,'2',1,2,0,12,'killed/f63fdeadc5',1893974440200,1893974440200,'ValueError: the card is stolen','Traceback (most recent call last):\n  File \"shop.py\", line 62, in charge\n    raise ValueError(f\"the card is {card}\")\nValueError: the card is stolen\n',1,2,'{\"order\":2,\"card\":\"stolen\"}',NULL,1,'{\"attempts\":[[1,\"killed\",1893974400200,1893974400200,\"ValueError: the card is stolen\"]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1a2d04fd14e028b3fd24aea7e1490','charge',1893974480000,'task/0/0/light/=charge',1893974480000,'cancelled',0,1,'3',1,0,0,0,NULL,NULL,1893974400000,'replaced by a later enqueue of its key',NULL,1,0,'{\"order\":0}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('bank','1a2d04fd42312bb39aefb16f8f74b','sync',1893974400000,'~syncatask:partitioned/0/0/light/=sync',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{\"account\":\"a\"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('bank','1a2d04fd4266c7d5ad0a31b9900c9','sync',1893974400000,'~syncatask:partitioned/0/0/light/=sync',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{\"account\":\"a\"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('bank','1a2d04fd431700fa6064e6ed38da5','plain',1893974400000,'task/0/0/light/=plain',1893974400000,'succeeded',0,1,'welcome',1,1,0,1,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{\"label\":\"unique\"}',NULL,0,'{\"unique_for\":86400000}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('bank','1b8f9abdc00482d5345be-0000000','square',1893974400000,'task/0/0/light/=square',1893974400000,'succeeded',0,1,NULL,1,1,0,1,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{\"number\":0}','0',0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('bank','1b8f9abdc00482d5345be-0000001','square',1893974440000,'task/0/0/light/=square',1893974440000,'succeeded',0,1,NULL,1,1,0,3,'killed/6e3ad8d43d',1893974440000,1893974440000,NULL,NULL,1,0,'{\"number\":1}','1',0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9abdc00fef252d80c9e181d2c','paced',1893974400000,'window/0/0/light/threads',1893974400000,'succeeded',0,1,NULL,0,1,0,1,'left/ad99bb45fd',1893974400000,1893974400000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"pace\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9abef88c0f4edd9b3fdd78afc','twice',1893974405000,'window/0/0/light/threads',1893974405000,'succeeded',0,1,NULL,0,1,0,3,'killed/f63fdeadc5',1893974405000,1893974405000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac2a20830fec8c05ed655c30','tick',1893974420000,'window/0/0/light/threads',1893974420000,'succeeded',0,1,NULL,0,1,0,5,'killed/f63fdeadc5',1893974420000,1893974420000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac3da80d34fbe305d2743391','paced',1893974425000,'window/0/0/light/threads',1893974425000,'succeeded',0,1,NULL,0,1,0,6,'killed/f63fdeadc5',1893974425000,1893974425000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"pace\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac51302a31e99ee5f67655d5','downstream',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,10,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac51307ad99bafe364fa2963','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',1,2,NULL,0,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"cf169e4f/1893974400000/1893974430000\",\"parts\":3,\"began\":1893974430000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"us\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130866e7f46d5226f31b3','remind',1893974430000,'task/0/0/light/=remind',1893974430000,'succeeded',0,1,'customer 7',1,1,0,8,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,'{\"customer\":\"Ann\"}',NULL,0,'{\"turn\":\"catch-up\",\"key\":\"customer 7\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac513098e1be510fe45cfc1d','sharded',1893974430000,'window/0/0/light/=sharded',1893974430000,'succeeded',-1,2,NULL,0,1,0,9,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"cf169e4f/1893974400000/1893974430000\",\"parts\":3,\"began\":1893974430000,\"reports\":true,\"shard\":0,\"hook\":\"after\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130a07e95ccda5c4eb63b','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',0,2,NULL,0,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"cf169e4f/1893974400000/1893974430000\",\"parts\":3,\"began\":1893974430000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"eu\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130f9d879207157bfdca9','quartz',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac7840774287e001163d9ca1','tick',1893974440000,'window/0/0/light/threads',1893974440000,'succeeded',0,1,NULL,0,1,0,11,'killed/f63fdeadc5',1893974440000,1893974440000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac8bc840263ae47499087bd4','overridden',1893974445000,'window/0/0/light/=overridden',1893974445000,'succeeded',0,1,NULL,0,1,0,13,'killed/f63fdeadc5',1893974445000,1893974445000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac9f5019c6ce938b96587330','paced',1893974450000,'window/0/0/light/threads',1893974450000,'succeeded',0,1,NULL,0,1,0,14,'killed/f63fdeadc5',1893974450000,1893974450000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"pace\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6600024bfef378c19bfb6','tick',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6600ffbb07aa4cf5ce21f','mornings',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc66029b1205e3a110ded09','quartz',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6603689139a0f5d5b1453','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',1,2,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"cf169e4f/1893974400006/1893974460000\",\"parts\":3,\"began\":1893974460000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"us\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6603b2e73ff883b40bf95','everywhere',1893974460000,'window:pinned:bae5e43f2087c844/0/0/light/threads',1893974460000,'succeeded',1436377925,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"window\":\"11c209b4/1893974400000/1893974460000\",\"shard\":0}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc66053b21e8be65cd24303','downstream',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,19,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc66057eff8ca7abc472f71','sharded',1893974460000,'window/0/0/light/=sharded',1893974460000,'succeeded',-1,2,NULL,0,1,0,17,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"cf169e4f/1893974400006/1893974460000\",\"parts\":3,\"began\":1893974460000,\"reports\":true,\"shard\":0,\"hook\":\"after\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6605b65037aea41e0ff22','remind',1893974460000,'task/0/0/light/=remind',1893974460000,'succeeded',0,1,'customer 7',1,1,0,18,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,'{\"customer\":\"Ann\"}',NULL,0,'{\"turn\":\"catch-up\",\"key\":\"customer 7\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc660e734dc511cb6c977a2','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',0,2,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"cf169e4f/1893974400006/1893974460000\",\"parts\":3,\"began\":1893974460000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"eu\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('bank','1b8f9acca05e3b78266b1d6b3a910','early',1893974460000,'window/0/0/light/threads',1893974460933,'succeeded',0,1,NULL,0,1,0,5,'killed/6e3ad8d43d',1893974460933,1893974460933,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"reconcile\"]}',NULL,NULL,NULL);
/*!40000 ALTER TABLE `onbeat_history` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_history_blocks`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_history_blocks` (
  `namespace` varchar(64) NOT NULL,
  `id_prefix` varchar(64) NOT NULL,
  `first_id` varchar(64) NOT NULL,
  `last_id` varchar(64) NOT NULL,
  `job` varchar(200) NOT NULL,
  `first_due` bigint(20) NOT NULL,
  `last_due` bigint(20) NOT NULL,
  `first_finished` bigint(20) NOT NULL,
  `last_finished` bigint(20) NOT NULL,
  `size` int(11) NOT NULL,
  `bytes` bigint(20) NOT NULL,
  `ids` mediumtext NOT NULL,
  `fields` mediumtext NOT NULL,
  PRIMARY KEY (`id_prefix`,`last_id`),
  KEY `onbeat_blocks_by_job` (`namespace`,`job`,`last_due`,`last_id`),
  KEY `onbeat_blocks_by_due` (`namespace`,`last_due`,`last_id`),
  KEY `onbeat_blocks_by_age` (`namespace`,`first_finished`,`last_id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_history_blocks` DISABLE KEYS */;
INSERT INTO `onbeat_history_blocks` VALUES ('shop','1a2d04fd','1a2d04fd1582bb7cc21c7693417af','1a2d04fd1582bb7f4bd51a95a9315','double',1893974407000,1893974407000,1893974407000,1893974407000,8,107,'[\"1a2d04fd1582bb7cc21c7693417af\",\"1a2d04fd1582bb7d59aee121ab5e3\",\"1a2d04fd1582bb7d90a39f6c698a4\",\"1a2d04fd1582bb7e17bc4ad4b50cb\",\"1a2d04fd1582bb7e4209be45b23a7\",\"1a2d04fd1582bb7e808f21bbfd769\",\"1a2d04fd1582bb7eeae2361579798\",\"1a2d04fd1582bb7f4bd51a95a9315\"]','{\"job\":\"double\",\"due\":1893974407000,\"lane\":\"task/0/0/light/=double\",\"ready_at\":1893974407000,\"state\":\"succeeded\",\"failover\":true,\"attempt\":1,\"token\":4,\"node\":\"killed/f63fdeadc5\",\"started\":1893974407000,\"finished\":1893974407000,\"payload\":[\"{\\\"number\\\":0}\",\"{\\\"number\\\":1}\",\"{\\\"number\\\":2}\",\"{\\\"number\\\":3}\",\"{\\\"number\\\":4}\",\"{\\\"number\\\":5}\",\"{\\\"number\\\":6}\",\"{\\\"number\\\":7}\"],\"result\":[\"0\",\"2\",\"4\",\"6\",\"8\",\"10\",\"12\",\"14\"]}');
/*!40000 ALTER TABLE `onbeat_history_blocks` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_jobs`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_jobs` (
  `namespace` varchar(64) NOT NULL,
  `name` varchar(200) NOT NULL,
  `plan` mediumtext NOT NULL,
  `version` bigint(20) NOT NULL,
  `cursor` bigint(20) NOT NULL,
  `wake_at` bigint(20) DEFAULT NULL,
  `memo` mediumtext NOT NULL,
  `key` varchar(200) NOT NULL,
  `payload` mediumtext DEFAULT NULL,
  `schedule_of` varchar(200) NOT NULL,
  PRIMARY KEY (`namespace`,`name`,`key`),
  KEY `onbeat_jobs_waking` (`namespace`,`schedule_of`,`wake_at`),
  KEY `onbeat_jobs_listed` (`namespace`,`schedule_of`,`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_jobs` DISABLE KEYS */;
INSERT INTO `onbeat_jobs` VALUES ('bank','early','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"jitter\\\":2000}\",\"seen\":[\"1f5b432b72c080d6\"],\"adopted\":1893974400000,\"choices\":{},\"downstream\":[\"reconcile\"]}',1893974400000,1893974460000,1893974520933,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','fetch','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[]}\",\"seen\":[\"66d441d2691eae5b\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','late','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"retries\\\":1,\\\"backoff\\\":40000,\\\"grace\\\":60000}\",\"seen\":[\"08b6a0c67e76dd6f\"],\"adopted\":1893974400000,\"choices\":{},\"downstream\":[\"reconcile\"]}',1893974400000,1893974460000,1893974520000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','onboard','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[],\\\"keep_logs\\\":true}\",\"seen\":[\"c71580c92d0db973\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','orders','{\"definition\":\"{\\\"schedule\\\":{\\\"dialect\\\":\\\"celery\\\",\\\"expression\\\":\\\"0 0 1-7 * mon\\\",\\\"kind\\\":\\\"cron\\\",\\\"timezone\\\":\\\"UTC\\\"},\\\"grace\\\":60000}\",\"seen\":[\"506eceaae708faa7\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,1896393600000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','plain','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"label\\\",true]]}\",\"seen\":[\"9b4885d88fc37e69\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','plain','{\"definition\":\"{\\\"schedule\\\":{\\\"dialect\\\":\\\"aws\\\",\\\"expression\\\":\\\"cron(2 0 * * ? *)\\\",\\\"kind\\\":\\\"cron\\\",\\\"timezone\\\":\\\"UTC\\\"},\\\"grace\\\":60000}\",\"seen\":[]}',1893974400000,1893974400000,1893974520000,'','aws','{\"label\":\"aws\"}','plain');
INSERT INTO `onbeat_jobs` VALUES ('bank','plain','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":50000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000}\",\"seen\":[]}',1893974400001,1893974400000,NULL,'{\"type\":\"paused\"}\n','paused','{\"label\":\"paused\"}','plain');
INSERT INTO `onbeat_jobs` VALUES ('bank','post','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"retries\\\":1,\\\"backoff\\\":90000,\\\"parameters\\\":[[\\\"account\\\",true],[\\\"cents\\\",true]],\\\"partition\\\":\\\"{account}\\\",\\\"ordered\\\":true}\",\"seen\":[\"fcfb63212398bfdb\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','reconcile','{\"definition\":\"{\\\"schedule\\\":{\\\"kind\\\":\\\"none\\\"},\\\"grace\\\":60000,\\\"after\\\":[\\\"early\\\",\\\"late\\\"]}\",\"seen\":[\"868ec3c72b45ca35\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400002,1893974400000,NULL,'{\"type\":\"join\",\"due\":1893974460000,\"succeeded\":[\"early\"]}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','square','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"number\\\",true]]}\",\"seen\":[\"6f1b670b1473dde3\"],\"adopted\":1893974400000,\"choices\":{\"limits_override\":{\"limits\":{\"concurrency\":3},\"stamp\":{\"by\":\"operator\",\"at\":1893974400000}}}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','sync','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"account\\\",true]],\\\"rate\\\":[2,100000],\\\"partition\\\":\\\"{account}\\\"}\",\"seen\":[\"fd58f51a0e6149fc\"],\"adopted\":1893974400000,\"choices\":{\"paused_partitions\":{\"closed\":{\"by\":\"operator\",\"at\":1893974400000}}}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','tell','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"run_id\\\",true]]}\",\"seen\":[\"a3c9b1b7901aaf60\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','total','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[]}\",\"seen\":[\"66d441d2691eae5b\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('bank','wire','{\"definition\":\"{\\\"schedule\\\":{},\\\"parameters\\\":[],\\\"on_failure\\\":\\\"tell\\\",\\\"keep_logs\\\":true}\",\"seen\":[\"10e89e0170ca0742\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','backup','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"stored\\\":\\\"024ea7dd5e875432\\\",\\\"command\\\":\\\"true\\\"}\",\"seen\":[\"96a1a58b47510bdc\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,1893974400000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','charge','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"retries\\\":1,\\\"backoff\\\":40000,\\\"parameters\\\":[[\\\"order\\\",true],[\\\"card\\\",false]]}\",\"seen\":[\"cfde38d437b80a6d\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','double','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"number\\\",true]]}\",\"seen\":[\"6f1b670b1473dde3\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','downstream','{\"definition\":\"{\\\"schedule\\\":{\\\"kind\\\":\\\"none\\\"},\\\"grace\\\":60000,\\\"after\\\":\\\"sharded\\\"}\",\"seen\":[\"6489d2fda26e4ee8\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400010,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','everywhere','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"placement\\\":{\\\"shards\\\":\\\"per-node\\\"}}\",\"seen\":[\"a625010bcdcea4f6\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974460000,1893974520000,'{\"type\":\"position\",\"split\":\"6af1aadc8f205f5a\"}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','export','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[]}\",\"seen\":[\"66d441d2691eae5b\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','fragile','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000}\",\"seen\":[\"664d7c602a4867ed\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974460000,1893974520000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','grouped','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"group\\\":\\\"grouped\\\",\\\"grace\\\":60000}\",\"seen\":[\"9f5dcf70a2997821\"],\"adopted\":1893974400000,\"choices\":{},\"paused\":{\"by\":\"operator\",\"at\":1893974400000}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','monthly','{\"definition\":\"{\\\"schedule\\\":{\\\"kind\\\":\\\"calendar\\\",\\\"months\\\":1,\\\"start_ms\\\":1893974400000,\\\"timezone\\\":\\\"UTC\\\"},\\\"grace\\\":60000,\\\"aliases\\\":[\\\"old name\\\"]}\",\"seen\":[\"be0cb9a752eda970\"],\"adopted\":1893974400000,\"choices\":{},\"former\":[\"old name\"]}',1893974400000,1893974400000,1896652800000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','mornings','{\"definition\":\"{\\\"schedule\\\":{\\\"between\\\":[\\\"00:00\\\",\\\"12:00\\\"],\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"daily\\\",\\\"timezone\\\":\\\"UTC\\\",\\\"weekdays\\\":\\\"MON-SUN\\\"},\\\"grace\\\":60000}\",\"seen\":[\"c07cecfcbd4720ab\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974460000,1893974520000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','nightly','{\"definition\":\"{\\\"schedule\\\":{\\\"dialect\\\":\\\"unix\\\",\\\"expression\\\":\\\"0 3 * * *\\\",\\\"kind\\\":\\\"cron\\\",\\\"timezone\\\":\\\"UTC\\\"},\\\"grace\\\":60000}\",\"seen\":[\"7eb5f4f617da0f1a\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974400000,1893974465000,'{\"type\":\"backfill\",\"after\":1893801599999,\"until\":1893974399999,\"request\":\"backfill by operator\",\"schedule\":{\"dialect\":\"unix\",\"expression\":\"0 3 * * *\",\"kind\":\"cron\",\"timezone\":\"UTC\"}}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','overridden','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"group\\\":\\\"overridden\\\",\\\"grace\\\":60000}\",\"seen\":[\"fafcd5f9afbf5ee8\"],\"adopted\":1893974400000,\"gap\":{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"until\":1893974400000,\"reason\":\"the schedule changed\",\"owed_until\":1893974400000},\"choices\":{\"override\":{\"schedule\":{\"interval_ms\":45000,\"kind\":\"every\",\"mode\":\"grid\"},\"stamp\":{\"by\":\"operator\",\"at\":1893974400000}},\"relocation\":{\"stamp\":{\"by\":\"operator\",\"at\":1893974400000},\"require\":{\"zone\":[\"a\"]}}}}',1893974400001,1893974445000,1893974490000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','paced','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":25000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"after-finish\\\",\\\"times\\\":4},\\\"grace\\\":60000}\",\"seen\":[\"3d8b230ed54f0af8\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400009,1893974450000,1893974475000,'{\"type\":\"position\",\"schedule\":\"a89d233b14deb938\",\"since\":1893974400000,\"fired\":3,\"due\":1893974475000}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','paused','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"group\\\":\\\"paused\\\",\\\"grace\\\":60000}\",\"seen\":[\"945f81278c36e109\"],\"adopted\":1893974400000,\"choices\":{\"pause\":{\"by\":\"operator\",\"at\":1893974400000}},\"paused\":{\"by\":\"operator\",\"at\":1893974400000}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','quartz','{\"definition\":\"{\\\"schedule\\\":{\\\"dialect\\\":\\\"spring\\\",\\\"exclude\\\":[{\\\"kind\\\":\\\"any\\\",\\\"parts\\\":[{\\\"kind\\\":\\\"dates\\\",\\\"timezone\\\":\\\"Asia/Tokyo\\\",\\\"values\\\":[\\\"2030-12-25\\\"]},{\\\"kind\\\":\\\"weekdays\\\",\\\"timezone\\\":\\\"Asia/Tokyo\\\",\\\"values\\\":[\\\"SUN\\\"]}]}],\\\"expression\\\":\\\"0/30 * * ? * MON\\\",\\\"kind\\\":\\\"cron\\\",\\\"timezone\\\":\\\"Asia/Tokyo\\\"},\\\"grace\\\":60000}\",\"seen\":[\"b1184462f0c3aecf\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974460000,1893974490000,'{\"type\":\"position\",\"offsets\":[[\"Asia/Tokyo\",32400000]]}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','remind','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"customer\\\",true]]}\",\"seen\":[\"0b3b0672ddf02dcc\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','remind','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":30000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"missed\\\":\\\"all\\\",\\\"grace\\\":60000}\",\"seen\":[]}',1893974400006,1893974460000,1893974490000,'','customer 7','{\"customer\":\"Ann\"}','remind');
INSERT INTO `onbeat_jobs` VALUES ('shop','resumable','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"failover\\\":true,\\\"grace\\\":60000}\",\"seen\":[\"27858e320606555b\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974460000,1893974465000,'{\"type\":\"runnow\",\"id\":\"1b8f9acd9e8587c3a1fcd7cc7590b\",\"due\":1893974465000,\"request\":\"run now by operator\"}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','sharded','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":30000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"placement\\\":{\\\"shards\\\":[\\\"{\\\\\\\"region\\\\\\\":\\\\\\\"eu\\\\\\\"}\\\",\\\"{\\\\\\\"region\\\\\\\":\\\\\\\"us\\\\\\\"}\\\"],\\\"prefer\\\":{\\\"zone\\\":[\\\"a\\\"]}},\\\"hooks\\\":[\\\"after\\\"]}\",\"seen\":[\"8445aae957953903\"],\"adopted\":1893974400000,\"choices\":{},\"downstream\":[\"downstream\"]}',1893974400012,1893974460000,1893974490000,'{\"type\":\"position\",\"split\":\"9728014d240c8c70\"}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','tick','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":20000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"missed\\\":\\\"all\\\",\\\"group\\\":\\\"clock\\\",\\\"description\\\":\\\"é🕗\\\",\\\"grace\\\":60000}\",\"seen\":[\"86f0a6ab8de3233f\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400009,1893974460000,1893974480000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','twice','{\"definition\":\"{\\\"schedule\\\":{\\\"kind\\\":\\\"union\\\",\\\"parts\\\":[{\\\"instant_ms\\\":1893974405000,\\\"kind\\\":\\\"at\\\"},{\\\"instant_ms\\\":1893974495000,\\\"kind\\\":\\\"at\\\"}]},\\\"grace\\\":60000}\",\"seen\":[\"0e22c2ec603946fc\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974405000,1893974495000,'{\"type\":\"position\",\"schedule\":\"56b92bb378fed6a1\",\"since\":1893974400000,\"due\":1893974400000}\n','',NULL,'');
/*!40000 ALTER TABLE `onbeat_jobs` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_limits`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_limits` (
  `namespace` varchar(64) NOT NULL,
  `topic` varchar(220) NOT NULL,
  `key` varchar(200) NOT NULL,
  `until` bigint(20) NOT NULL,
  `text` text NOT NULL,
  PRIMARY KEY (`namespace`,`topic`,`key`),
  KEY `onbeat_limits_by_end` (`namespace`,`until`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_limits` DISABLE KEYS */;
INSERT INTO `onbeat_limits` VALUES ('bank','held','fetch',1893974500200,'');
INSERT INTO `onbeat_limits` VALUES ('bank','starts','sync',1893974500200,'1893974400200:2');
INSERT INTO `onbeat_limits` VALUES ('bank','unique/plain','welcome',1894060800000,'1a2d04fd431700fa6064e6ed38da5');
/*!40000 ALTER TABLE `onbeat_limits` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_manifests`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_manifests` (
  `namespace` varchar(64) NOT NULL,
  `id` varchar(64) NOT NULL,
  PRIMARY KEY (`namespace`,`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_manifests` DISABLE KEYS */;
INSERT INTO `onbeat_manifests` VALUES ('bank','296069743103f7ea');
INSERT INTO `onbeat_manifests` VALUES ('shop','46245469018f76dd');
INSERT INTO `onbeat_manifests` VALUES ('shop','stored-287536ac3d521b22');
/*!40000 ALTER TABLE `onbeat_manifests` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_namespaces`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_namespaces` (
  `name` varchar(64) NOT NULL,
  `revision` bigint(20) NOT NULL,
  `controls` mediumtext NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_namespaces` DISABLE KEYS */;
INSERT INTO `onbeat_namespaces` VALUES ('bank',3,'{\"held\":[],\"limits\":{\"square\":{\"concurrency\":3}},\"paused_partitions\":{\"sync\":[\"closed\"]}}');
INSERT INTO `onbeat_namespaces` VALUES ('shop',6,'{\"groups\":{\"grouped\":{\"by\":\"operator\",\"at\":1893974400000}},\"standby\":{\"left\":{\"by\":\"operator\",\"at\":1893974400000}},\"held\":[\"grouped\",\"paused\"],\"hooks\":{\"sharded\":[\"after\"]},\"heirs\":{\"old name\":\"monthly\"},\"placements\":{\"everywhere\":{\"shards\":\"per-node\"},\"overridden\":{\"require\":{\"zone\":[\"a\"]}},\"sharded\":{\"shards\":2,\"prefer\":{\"zone\":[\"a\"]}}}}');
/*!40000 ALTER TABLE `onbeat_namespaces` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_nodes`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_nodes` (
  `namespace` varchar(64) NOT NULL,
  `id` varchar(300) NOT NULL,
  `manifest` varchar(64) NOT NULL,
  `timeout` bigint(20) NOT NULL,
  `details` mediumtext NOT NULL,
  `skew` bigint(20) NOT NULL,
  `state` varchar(16) NOT NULL,
  `started` bigint(20) NOT NULL,
  `seen` bigint(20) NOT NULL,
  PRIMARY KEY (`namespace`,`id`),
  CONSTRAINT `stop_old_nodes_and_upgrade_onbeat_for_store_format_2` CHECK (`state` <> 'alive' or ascii(`details`) = 32)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_nodes` DISABLE KEYS */;
INSERT INTO `onbeat_nodes` VALUES ('bank','killed/6e3ad8d43d','296069743103f7ea',30000,' {\"host\":\"host\",\"pid\":32024,\"workers\":16,\"async_workers\":256}',0,'alive',1893974400000,1893974460000);
INSERT INTO `onbeat_nodes` VALUES ('shop','killed/f63fdeadc5','46245469018f76dd',30000,' {\"host\":\"host\",\"pid\":32024,\"labels\":{\"zone\":\"a\"},\"capacity\":2,\"workers\":16,\"async_workers\":256}',0,'alive',1893974400000,1893974460000);
INSERT INTO `onbeat_nodes` VALUES ('shop','left/ad99bb45fd','46245469018f76dd',30000,' {\"host\":\"host\",\"pid\":32024,\"labels\":{\"zone\":\"a\"},\"capacity\":2.0,\"workers\":16,\"async_workers\":256,\"leaving\":true}',0,'left',1893974400000,1893974400000);
/*!40000 ALTER TABLE `onbeat_nodes` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_notes`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_notes` (
  `namespace` varchar(64) NOT NULL,
  `topic` varchar(255) NOT NULL,
  `key` varchar(255) NOT NULL,
  `text` mediumtext NOT NULL,
  PRIMARY KEY (`namespace`,`topic`,`key`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_notes` DISABLE KEYS */;
INSERT INTO `onbeat_notes` VALUES ('bank','activity','00080718','{\"minutes\":{\"0\":[5,0,2,0,7,1200,200],\"1\":[1,0,1,0,2,0,0]},\"slowest\":{\"fetch\":0,\"plain\":0,\"square\":0,\"post\":0,\"sync\":0,\"late\":0,\"early\":0}}');
INSERT INTO `onbeat_notes` VALUES ('bank','batches','e47065423ffb7d2acba41','{\"id\":\"1b8f9abdc00482d5345be\",\"state\":\"running\",\"changed\":1893974400000,\"key\":\"squares\",\"total\":4,\"checksum\":\"2bbd81cd7e953675\",\"tasks\":[\"square\"],\"then\":\"total\"}');
INSERT INTO `onbeat_notes` VALUES ('bank','batches/keys','squares','1b8f9abdc00482d5345be');
INSERT INTO `onbeat_notes` VALUES ('bank','batches/open','1b8f9abdc00482d5345be','');
INSERT INTO `onbeat_notes` VALUES ('bank','changes','fe47065423ff/19924096f06','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"pause partition\",\"target\":\"sync\",\"detail\":\"closed\"}');
INSERT INTO `onbeat_notes` VALUES ('bank','changes','fe47065423ff/2007b89764c','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"override\",\"target\":\"square\",\"detail\":\"concurrency 3\"}');
INSERT INTO `onbeat_notes` VALUES ('bank','results','1b8f9abdc00482d5345be/+0000','..');
INSERT INTO `onbeat_notes` VALUES ('bank','results','1b8f9abdc00482d5345be/00000','0	square	0\n1	square	1\n');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','guard','{\"writers\":{\"f95437049f8d79eb\":3}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/03','{\"jobs\":{\"fetch\":{\"outcomes\":{\"retried\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,1,0,0,0,0,0,0,0],200],\"touched\":1893974401200}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/11','{\"jobs\":{\"early\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460933,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/13','{\"jobs\":{\"post\":{\"outcomes\":{\"retried\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,1,0,0,0,0,0,0,0],200],\"touched\":1893974401200}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/15','{\"jobs\":{\"plain\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,1,0,0,0,0,0,0,0],200],\"last_success\":1893974400200,\"touched\":1893974401200}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/21','{\"jobs\":{\"late\":{\"outcomes\":{\"retried\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/41','{\"jobs\":{\"square\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,1,0,0,0,0,0,0,0],200],\"last_success\":1893974440000,\"touched\":1893974441000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','tallies','jobs/58','{\"jobs\":{\"sync\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,2,0,0,0,0,0,0,0],400],\"last_success\":1893974400200,\"touched\":1893974401200}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('bank','values','1a2d04fd42d22b0a15b76a405fddd/account','{\"name\":\"account\",\"attempt\":1,\"number\":1,\"started\":1893974400200,\"finished\":1893974400200,\"call\":null,\"result\":null}');
INSERT INTO `onbeat_notes` VALUES ('bank','values','1b8f9abdc00482d5345be/then','{\"run\":{\"id\":\"1a2d04fd42e206d2ad579c9aa8ddb\",\"job\":\"total\",\"due\":0,\"lane\":\"task/0/0/light/=total\",\"ready_at\":0,\"failover\":true,\"payload\":\"{}\",\"terms\":\"{\\\"batch\\\":\\\"1b8f9abdc00482d5345be\\\"}\"},\"when\":{\"millis\":0,\"is_delay\":true}}');
INSERT INTO `onbeat_notes` VALUES ('shop','activity','00080718','{\"minutes\":{\"0\":[22,1,2,0,25,400,200],\"1\":[9,0,0,0,9,0,0]},\"slowest\":{\"paced\":0,\"charge\":0,\"twice\":0,\"double\":0,\"tick\":0,\"quartz\":0,\"sharded\":0,\"remind\":0,\"downstream\":0,\"overridden\":0,\"everywhere\":0,\"mornings\":0},\"failing\":{\"charge\":1}}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe4706532617/199ef491d8e','{\"at\":1893974465000,\"by\":\"operator\",\"action\":\"backfill\",\"target\":\"nightly\",\"detail\":\"2 from 2030-01-05T00:00:00+00:00\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe4706532617/2008a64925a','{\"at\":1893974465000,\"by\":\"operator\",\"action\":\"run now\",\"target\":\"resumable\",\"detail\":\"1b8f9acd9e8587c3a1fcd7cc7590b\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/19669269223','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"import\",\"target\":\"backup\",\"detail\":\"added\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/1970ea016c3','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"drain\",\"target\":\"left\",\"detail\":null}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/1987b3a83d0','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"override\",\"target\":\"overridden\",\"detail\":\"every 45s (UTC); require zone=a\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/199294fac45','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"pause group\",\"target\":\"grouped\",\"detail\":null}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/2008f074101','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"pause\",\"target\":\"paused\",\"detail\":null}');
INSERT INTO `onbeat_notes` VALUES ('shop','placement','map','{\"inputs\":\"5f57fb86c40caccc\",\"tags\":[\"bae5e43f2087c844\"],\"owners\":{\"sharded\":[0,0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/remind','key/customer 7','{\"count\":2}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/sharded','shard/0','{\"count\":2}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/sharded','shard/1','{\"count\":2}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/tick','shard/0','{\"count\":3}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','guard','{\"writers\":{\"bfca81ad4f2b5653\":1,\"bae5e43f2087c844\":10}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/07','{\"jobs\":{\"downstream\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/10','{\"jobs\":{\"sharded\":{\"outcomes\":{\"succeeded\":6},\"duration\":[[6,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[6,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/12','{\"jobs\":{\"tick\":{\"outcomes\":{\"succeeded\":3},\"duration\":[[3,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[3,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/13','{\"jobs\":{\"remind\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/18','{\"jobs\":{\"everywhere\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/42','{\"jobs\":{\"overridden\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974445000,\"touched\":1893974446000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/43','{\"jobs\":{\"twice\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974405000,\"touched\":1893974406200}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/44','{\"jobs\":{\"mornings\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/46','{\"jobs\":{\"paced\":{\"outcomes\":{\"succeeded\":3},\"duration\":[[3,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[3,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974450000,\"touched\":1893974451000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/47','{\"jobs\":{\"double\":{\"outcomes\":{\"succeeded\":8},\"duration\":[[8,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[8,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974407000,\"touched\":1893974411200}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/48','{\"jobs\":{\"quartz\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/52','{\"jobs\":{\"charge\":{\"outcomes\":{\"retried\":2,\"succeeded\":1,\"failed\":1},\"duration\":[[4,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,2,0,0,0,0,0,0,0],400],\"last_success\":1893974400200,\"incidents\":{\"failed\":[1,1893974440200,\"1a2d04fd14c48631d3b2d52089b01\",\"ValueError: the card is stolen\"]},\"touched\":1893974451000}},\"expired\":{\"duration\":[[0,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','locks','{\"locks\":{\"till\":{\"acquired\":1,\"held\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_acquired\":1893974460000,\"taker\":\"killed\",\"streak\":1,\"touched\":1893974461000}}}');
/*!40000 ALTER TABLE `onbeat_notes` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_runs`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_runs` (
  `namespace` varchar(64) NOT NULL,
  `id` varchar(64) NOT NULL,
  `job` varchar(200) NOT NULL,
  `due` bigint(20) NOT NULL,
  `lane` varchar(640) NOT NULL,
  `ready_at` bigint(20) NOT NULL,
  `state` varchar(16) NOT NULL,
  `shard` int(11) NOT NULL,
  `shards` int(11) NOT NULL,
  `key` varchar(200) DEFAULT NULL,
  `failover` tinyint(1) NOT NULL,
  `attempt` int(11) NOT NULL,
  `deaths` int(11) NOT NULL,
  `token` bigint(20) NOT NULL,
  `node` varchar(300) DEFAULT NULL,
  `started` bigint(20) DEFAULT NULL,
  `finished` bigint(20) DEFAULT NULL,
  `reason` text DEFAULT NULL,
  `error` mediumtext DEFAULT NULL,
  `windows` bigint(20) NOT NULL,
  `failures` int(11) NOT NULL,
  `payload` mediumtext DEFAULT NULL,
  `result` mediumtext DEFAULT NULL,
  `dead_letter` tinyint(1) NOT NULL,
  `terms` mediumtext DEFAULT NULL,
  `progress` mediumtext DEFAULT NULL,
  `output` mediumtext DEFAULT NULL,
  `cancel_reason` text DEFAULT NULL,
  PRIMARY KEY (`id`),
  UNIQUE KEY `onbeat_runs_by_key` (`namespace`,`job`,`key`,`state`),
  KEY `onbeat_runs_waiting` (`namespace`,`state`,`lane`,`ready_at`),
  KEY `onbeat_runs_held` (`namespace`,`node`),
  KEY `onbeat_runs_by_job` (`namespace`,`job`,`due`,`id`),
  KEY `onbeat_runs_expiring` (`namespace`,`finished`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_runs` DISABLE KEYS */;
INSERT INTO `onbeat_runs` VALUES ('shop','1a2d04fd1506851b12f3f1fd41bcb','charge',1893974480000,'task/5/0/light/=charge',1893974480000,'pending',0,1,'3',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"order\":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1a2d04fd1552d40738d87ba381c39','charge',1893974450000,'task/0/0/light/=charge',1893974490000,'pending',0,1,NULL,1,1,0,15,NULL,NULL,NULL,'ValueError: the card is expired','Traceback (most recent call last):\n  File \"shop.py\", line 62, in charge\n    raise ValueError(f\"the card is {card}\")\nValueError: the card is expired\n',1,1,'{\"order\":4,\"card\":\"expired\"}',NULL,0,'{\"attempts\":[[1,\"killed\",1893974450000,1893974450000,\"ValueError: the card is expired\"]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1a2d04fd15654972ee0611c0434be','export',1893974400000,'task/0/0/light/=export',1893974400000,'running',0,1,'all',1,1,0,2,'killed/f63fdeadc5',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1a2d04fd36c646541c7f7258a86b9','export',1893974464000,'task/0/0/light/=export',1893974464000,'pending',0,1,'all',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd4275fd87d830bc1854932','sync',1893974400000,'~syncatask:partitioned/0/0/light/=sync',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"account\":\"a\"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd428340b05e352af71d08f','sync',1893974400000,'~syncclosedtask:partitioned/0/0/light/=sync',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"account\":\"closed\"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd4291ea20ab427c498b95b','post',1893974400000,'~posta+1893974400000000task:ordered/0/0/light/=post',1893974490200,'pending',0,1,NULL,1,1,0,2,NULL,NULL,NULL,'ConnectionError: the books are away','Traceback (most recent call last):\n  File \"bank.py\", line 38, in post\n    raise ConnectionError(\"the books are away\")\nConnectionError: the books are away\n',1,1,'{\"account\":\"a\",\"cents\":1}',NULL,0,'{\"attempts\":[[1,\"killed\",1893974400200,1893974400200,\"ConnectionError: the books are away\"]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd42a6a234702cb8e4cc932','post',1893974400000,'~posta1893974400000001task:ordered/0/0/light/=post',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"account\":\"a\",\"cents\":2}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd42b3da298efb56fe9332b','post',1893974400000,'~posta1893974400000002task:ordered/0/0/light/=post',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"account\":\"a\",\"cents\":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd42c0f120384adcf8a8145','fetch',1893974400000,'task/0/0/light/=fetch',1893974500200,'pending',0,1,NULL,1,1,0,1,NULL,NULL,NULL,'RetryLater',NULL,1,0,'{}',NULL,0,'{\"attempts\":[[1,\"killed\",1893974400200,1893974400200,\"RetryLater\"]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd42d22b09e76bcc818b3e8','wire',1893974400000,'task/0/0/light/=wire',1893974400000,'running',0,1,NULL,0,1,0,1,'killed/6e3ad8d43d',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,'{\"carried\":[[\"tenant\",\"\\\"acme\\\"\",false]]}',NULL,'2027-01-01T08:13:42.380Z WARNING bank: sending\n',NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd42d22b0a15b76a405fddd','onboard',1893974400000,'task/0/0/light/=onboard',1893974400000,'running',0,1,NULL,1,1,0,1,'killed/6e3ad8d43d',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,'{\"user_meta\":\"{\\\"user\\\":\\\"ada\\\"}\",\"carried\":[[\"tenant\",\"\\\"acme\\\"\",false]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd43536b64602d222235195','plain',1893974470000,'task/0/0/light/=plain',1893974470000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,1893974475000,NULL,NULL,1,0,'{\"label\":\"expired\"}',NULL,0,'{\"expires\":5000}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1a2d04fd6613ece2d8d42c07d2bce','plain',1893974490000,'task/0/0/light/=plain',1893974490000,'pending',0,1,'doc',1,0,0,0,NULL,1893974460000,NULL,NULL,NULL,1,0,'{\"label\":\"first edit\"}',NULL,0,'{\"call\":\"1a2d04fd6613ece2d8d42c07d2bce\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1b8f9abdc00482d5345be-0000002','square',1893974480000,'task/0/0/light/=square',1893974480000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"number\":2}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1b8f9abdc00482d5345be-0000003','square',1893974520000,'task/0/0/light/=square',1893974520000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"number\":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1b8f9acc6605109e65beee4780082','fragile',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1b8f9acc6606e9ed6b9f8b54dd7a3','resumable',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,1,1,0,16,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('bank','1b8f9acc660e09fde9144b1304f90','late',1893974460000,'window/0/0/light/threads',1893974500000,'pending',0,1,NULL,0,1,0,4,NULL,NULL,NULL,'ZeroDivisionError: division by zero','Traceback (most recent call last):\n  File \"bank.py\", line 78, in <lambda>\n    app.every(\"1m\", name=\"late\", retries=1, backoff=\"40s\")(lambda: 1 / (not stuck))\n                                                                   ~~^~~~~~~~~~~~~\nZeroDivisionError: division by zero\n',1,1,NULL,NULL,0,'{\"downstream\":[\"reconcile\"],\"attempts\":[[1,\"killed\",1893974460000,1893974460000,\"ZeroDivisionError: division by zero\"]]}',NULL,NULL,NULL);
/*!40000 ALTER TABLE `onbeat_runs` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_turns`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_turns` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `namespace` varchar(64) NOT NULL,
  `lane` varchar(300) NOT NULL,
  `key` varchar(200) NOT NULL,
  `ready_at` bigint(20) NOT NULL,
  PRIMARY KEY (`id`),
  KEY `onbeat_turns_in_line` (`namespace`,`lane`,`ready_at`,`id`),
  KEY `onbeat_turns_by_partition` (`key`,`lane`,`namespace`)
) ENGINE=InnoDB AUTO_INCREMENT=12 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_turns` DISABLE KEYS */;
INSERT INTO `onbeat_turns` VALUES (4,'bank','task:partitioned/0/0/light/=sync','closed',1893974400000);
INSERT INTO `onbeat_turns` VALUES (9,'bank','task:partitioned/0/0/light/=sync','a',1893974400200);
INSERT INTO `onbeat_turns` VALUES (11,'bank','task:ordered/0/0/light/=post','a',1893974490200);
/*!40000 ALTER TABLE `onbeat_turns` ENABLE KEYS */;
DROP TABLE IF EXISTS `shedlock`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `shedlock` (
  `name` varchar(64) NOT NULL,
  `lock_until` datetime(3) NOT NULL,
  `locked_at` datetime(3) NOT NULL DEFAULT current_timestamp(3),
  `locked_by` varchar(255) NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `shedlock` DISABLE KEYS */;
INSERT INTO `shedlock` VALUES ('year end','2036-12-29 08:13:42.179','2027-01-01 08:13:42.177','onbeat:host:32024:a7dfc6916bc90597');
/*!40000 ALTER TABLE `shedlock` ENABLE KEYS */;
/*!40103 SET TIME_ZONE=@OLD_TIME_ZONE */;

/*!40101 SET SQL_MODE=@OLD_SQL_MODE */;
/*!40014 SET FOREIGN_KEY_CHECKS=@OLD_FOREIGN_KEY_CHECKS */;
/*!40014 SET UNIQUE_CHECKS=@OLD_UNIQUE_CHECKS */;
/*!40101 SET CHARACTER_SET_CLIENT=@OLD_CHARACTER_SET_CLIENT */;
/*!40101 SET CHARACTER_SET_RESULTS=@OLD_CHARACTER_SET_RESULTS */;
/*!40101 SET COLLATION_CONNECTION=@OLD_COLLATION_CONNECTION */;
/*!40111 SET SQL_NOTES=@OLD_SQL_NOTES */;

