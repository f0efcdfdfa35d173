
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
INSERT INTO `onbeat_counters` VALUES ('shop','token',18);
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
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','charge','{\"schedule\":{},\"failover\":true,\"retries\":1,\"backoff\":40000,\"parameters\":[[\"order\",true],[\"card\",false]]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','downstream','{\"schedule\":{\"kind\":\"none\"},\"grace\":60000,\"after\":\"sharded\"}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','everywhere','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":\"per-node\"}}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','export','{\"schedule\":{},\"failover\":true,\"parameters\":[]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','fragile','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','grouped','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"grouped\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','monthly','{\"schedule\":{\"kind\":\"calendar\",\"months\":1,\"start_ms\":1893974400000,\"timezone\":\"UTC\"},\"grace\":60000,\"aliases\":[\"old name\"]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','mornings','{\"schedule\":{\"between\":[\"00:00\",\"12:00\"],\"interval_ms\":60000,\"kind\":\"daily\",\"timezone\":\"UTC\",\"weekdays\":\"MON-SUN\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','nightly','{\"schedule\":{\"dialect\":\"unix\",\"expression\":\"0 3 * * *\",\"kind\":\"cron\",\"timezone\":\"UTC\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','old name','{\"schedule\":{},\"alias_of\":\"monthly\"}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','overridden','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"overridden\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','paced','{\"schedule\":{\"interval_ms\":25000,\"kind\":\"every\",\"mode\":\"after-finish\",\"times\":4},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','paused','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"paused\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','quartz','{\"schedule\":{\"dialect\":\"spring\",\"exclude\":[{\"kind\":\"any\",\"parts\":[{\"kind\":\"dates\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"2030-12-25\"]},{\"kind\":\"weekdays\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"SUN\"]}]}],\"expression\":\"0/30 * * ? * MON\",\"kind\":\"cron\",\"timezone\":\"Asia/Tokyo\"},\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','remind','{\"schedule\":{},\"failover\":true,\"parameters\":[[\"customer\",true]]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','resumable','{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"failover\":true,\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','sharded','{\"schedule\":{\"interval_ms\":30000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":[\"{\\\"region\\\":\\\"eu\\\"}\",\"{\\\"region\\\":\\\"us\\\"}\"],\"prefer\":{\"zone\":[\"a\"]}},\"hooks\":[\"after\"]}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','tick','{\"schedule\":{\"interval_ms\":20000,\"kind\":\"every\",\"mode\":\"grid\"},\"missed\":\"all\",\"group\":\"clock\",\"description\":\"é🕗\",\"grace\":60000}');
INSERT INTO `onbeat_declarations` VALUES ('shop','73bebb0a875dfcb5','twice','{\"schedule\":{\"kind\":\"union\",\"parts\":[{\"instant_ms\":1893974405000,\"kind\":\"at\"},{\"instant_ms\":1893974495000,\"kind\":\"at\"}]},\"grace\":60000}');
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
INSERT INTO `onbeat_format` VALUES (1,1,1);
/*!40000 ALTER TABLE `onbeat_format` ENABLE KEYS */;
DROP TABLE IF EXISTS `onbeat_history`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `onbeat_history` (
  `namespace` varchar(64) NOT NULL,
  `id` varchar(64) NOT NULL,
  `job` varchar(200) NOT NULL,
  `due` bigint(20) NOT NULL,
  `lane` varchar(300) NOT NULL,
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
INSERT INTO `onbeat_history` VALUES ('shop','1a2b44f0bf1938450184f9d35fed','charge',1893974400000,'task/0/0/light/=charge',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/f63fdeadc5',1893974400200,1893974400200,NULL,NULL,1,0,'{\"order\":1}','{\"charged\":1}',0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1a2b44f0bf5dca4820216a5c79f0','charge',1893974400000,'task/0/0/light/=charge',1893974440200,'failed',0,1,'2',1,2,0,11,'killed/f63fdeadc5',1893974440200,1893974440200,'ValueError: the card is stolen','Traceback (most recent call last):\n  File \"shop.py\", line 62, in charge\n    raise ValueError(f\"the card is {card}\")\nValueError: the card is stolen\n',1,2,'{\"order\":2,\"card\":\"stolen\"}',NULL,1,'{\"attempts\":[[1,\"killed\",1893974400200,1893974400200,\"ValueError: the card is stolen\"]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1a2b44f0c09919fd3e77365eb4b0','charge',1893974480000,'task/0/0/light/=charge',1893974480000,'cancelled',0,1,'3',1,0,0,0,NULL,NULL,1893974400000,'replaced by a later enqueue of its key',NULL,1,0,'{\"order\":0}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9abdc00ff252d80c9e181d2c','paced',1893974400000,'window/0/0/light/threads',1893974400000,'succeeded',0,1,NULL,0,1,0,1,'left/ad99bb45fd',1893974400000,1893974400000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"pace\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9abef88fdc9882d49d55336d','twice',1893974405000,'window/0/0/light/threads',1893974405000,'succeeded',0,1,NULL,0,1,0,3,'killed/f63fdeadc5',1893974405000,1893974405000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac2a20ffdd78afcce32f20e','tick',1893974420000,'window/0/0/light/threads',1893974420000,'succeeded',0,1,NULL,0,1,0,4,'killed/f63fdeadc5',1893974420000,1893974420000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac3da8fe1ec1cebb0074493','paced',1893974425000,'window/0/0/light/threads',1893974425000,'succeeded',0,1,NULL,0,1,0,5,'killed/f63fdeadc5',1893974425000,1893974425000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"pace\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130034fbe305d2743391','remind',1893974430000,'task/0/0/light/=remind',1893974430000,'succeeded',0,1,'customer 7',1,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,'{\"customer\":\"Ann\"}',NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac513027a1a1295d99bafe3','downstream',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,9,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac513080fec8c05ed655c30','quartz',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,6,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130aaf588d86e7cd83fd','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',1,2,NULL,0,1,0,6,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"1893974400000/1893974430000\",\"parts\":3,\"began\":1893974430000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"us\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130bc95fc7b8ca189632','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',0,2,NULL,0,1,0,6,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"1893974400000/1893974430000\",\"parts\":3,\"began\":1893974430000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"eu\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac5130fd879207157bfdca9','sharded',1893974430000,'window/0/0/light/=sharded',1893974430000,'succeeded',-1,2,NULL,0,1,0,8,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"1893974400000/1893974430000\",\"parts\":3,\"began\":1893974430000,\"reports\":true,\"shard\":0,\"hook\":\"after\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac7840c41e6decc3bb5a5fc','tick',1893974440000,'window/0/0/light/threads',1893974440000,'succeeded',0,1,NULL,0,1,0,10,'killed/f63fdeadc5',1893974440000,1893974440000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac8bc8a72d4777d7e94fa86','overridden',1893974445000,'window/0/0/light/=overridden',1893974445000,'succeeded',0,1,NULL,0,1,0,12,'killed/f63fdeadc5',1893974445000,1893974445000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9ac9f501eceb2d494e2c4366','paced',1893974450000,'window/0/0/light/threads',1893974450000,'succeeded',0,1,NULL,0,1,0,13,'killed/f63fdeadc5',1893974450000,1893974450000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"pace\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6600b35027dff44afb56','quartz',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6600fbb07aa4cf5ce21f','downstream',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,18,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6604263ae47499087bd4','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',1,2,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"1893974400006/1893974460000\",\"parts\":3,\"began\":1893974460000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"us\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6604777ff10d4287e001','mornings',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc6605db4b2672b3b80d35','tick',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc660c96587330664c8547','remind',1893974460000,'task/0/0/light/=remind',1893974460000,'succeeded',0,1,'customer 7',1,1,0,17,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,'{\"customer\":\"Ann\"}',NULL,0,'{\"turn\":\"catch-up\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc660e3b051cfb2e73ff88','sharded',1893974460000,'window/0/0/light/=sharded',1893974460000,'succeeded',-1,2,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"1893974400006/1893974460000\",\"parts\":3,\"began\":1893974460000,\"reports\":true,\"shard\":0,\"hook\":\"after\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc660e719c89402fc12f3c','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',0,2,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"downstream\":[\"downstream\"],\"window\":\"1893974400006/1893974460000\",\"parts\":3,\"began\":1893974460000,\"reports\":true,\"parameter\":\"{\\\"region\\\":\\\"eu\\\"}\"}',NULL,NULL,NULL);
INSERT INTO `onbeat_history` VALUES ('shop','1b8f9acc660ea45ebeb12a7d8a13','everywhere',1893974460000,'window:pinned:bae5e43f2087c844/0/0/light/threads',1893974460000,'succeeded',1436377925,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{\"window\":\"1893974400000/1893974460000\",\"shard\":0}',NULL,NULL,NULL);
/*!40000 ALTER TABLE `onbeat_history` ENABLE KEYS */;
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
INSERT INTO `onbeat_jobs` VALUES ('shop','backup','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"stored\\\":\\\"024ea7dd5e875432\\\",\\\"command\\\":\\\"true\\\"}\",\"seen\":[\"96a1a58b47510bdc\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,1893974400000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','charge','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"retries\\\":1,\\\"backoff\\\":40000,\\\"parameters\\\":[[\\\"order\\\",true],[\\\"card\\\",false]]}\",\"seen\":[\"cfde38d437b80a6d\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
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
INSERT INTO `onbeat_jobs` VALUES ('shop','quartz','{\"definition\":\"{\\\"schedule\\\":{\\\"dialect\\\":\\\"spring\\\",\\\"exclude\\\":[{\\\"kind\\\":\\\"any\\\",\\\"parts\\\":[{\\\"kind\\\":\\\"dates\\\",\\\"timezone\\\":\\\"Asia/Tokyo\\\",\\\"values\\\":[\\\"2030-12-25\\\"]},{\\\"kind\\\":\\\"weekdays\\\",\\\"timezone\\\":\\\"Asia/Tokyo\\\",\\\"values\\\":[\\\"SUN\\\"]}]}],\\\"expression\\\":\\\"0/30 * * ? * MON\\\",\\\"kind\\\":\\\"cron\\\",\\\"timezone\\\":\\\"Asia/Tokyo\\\"},\\\"grace\\\":60000}\",\"seen\":[\"b1184462f0c3aecf\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974460000,1893974490000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','remind','{\"definition\":\"{\\\"schedule\\\":{},\\\"failover\\\":true,\\\"parameters\\\":[[\\\"customer\\\",true]]}\",\"seen\":[\"0b3b0672ddf02dcc\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','remind','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":30000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"missed\\\":\\\"all\\\",\\\"grace\\\":60000}\",\"seen\":[]}',1893974400006,1893974460000,1893974490000,'','customer 7','{\"customer\":\"Ann\"}','remind');
INSERT INTO `onbeat_jobs` VALUES ('shop','resumable','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":60000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"failover\\\":true,\\\"grace\\\":60000}\",\"seen\":[\"27858e320606555b\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974460000,1893974465000,'{\"type\":\"runnow\",\"id\":\"1b8f9acd9e8daaa401185bfe0972\",\"due\":1893974465000,\"request\":\"run now by operator\"}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','sharded','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":30000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"grace\\\":60000,\\\"placement\\\":{\\\"shards\\\":[\\\"{\\\\\\\"region\\\\\\\":\\\\\\\"eu\\\\\\\"}\\\",\\\"{\\\\\\\"region\\\\\\\":\\\\\\\"us\\\\\\\"}\\\"],\\\"prefer\\\":{\\\"zone\\\":[\\\"a\\\"]}},\\\"hooks\\\":[\\\"after\\\"]}\",\"seen\":[\"8445aae957953903\"],\"adopted\":1893974400000,\"choices\":{},\"downstream\":[\"downstream\"]}',1893974400012,1893974460000,1893974490000,'{\"type\":\"position\",\"split\":\"9728014d240c8c70\"}\n','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','tick','{\"definition\":\"{\\\"schedule\\\":{\\\"interval_ms\\\":20000,\\\"kind\\\":\\\"every\\\",\\\"mode\\\":\\\"grid\\\"},\\\"missed\\\":\\\"all\\\",\\\"group\\\":\\\"clock\\\",\\\"description\\\":\\\"é🕗\\\",\\\"grace\\\":60000}\",\"seen\":[\"86f0a6ab8de3233f\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400009,1893974460000,1893974480000,'','',NULL,'');
INSERT INTO `onbeat_jobs` VALUES ('shop','twice','{\"definition\":\"{\\\"schedule\\\":{\\\"kind\\\":\\\"union\\\",\\\"parts\\\":[{\\\"instant_ms\\\":1893974405000,\\\"kind\\\":\\\"at\\\"},{\\\"instant_ms\\\":1893974495000,\\\"kind\\\":\\\"at\\\"}]},\\\"grace\\\":60000}\",\"seen\":[\"0e22c2ec603946fc\"],\"adopted\":1893974400000,\"choices\":{}}',1893974400001,1893974405000,1893974495000,'{\"type\":\"position\",\"schedule\":\"56b92bb378fed6a1\",\"since\":1893974400000,\"due\":1893974400000}\n','',NULL,'');
/*!40000 ALTER TABLE `onbeat_jobs` ENABLE KEYS */;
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
INSERT INTO `onbeat_manifests` VALUES ('shop','73bebb0a875dfcb5');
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
  PRIMARY KEY (`namespace`,`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_nodes` DISABLE KEYS */;
INSERT INTO `onbeat_nodes` VALUES ('shop','killed/f63fdeadc5','73bebb0a875dfcb5',30000,'{\"host\":\"host\",\"pid\":18529,\"labels\":{\"zone\":\"a\"},\"capacity\":2,\"workers\":16,\"async_workers\":256}',0,'alive',1893974400000,1893974460000);
INSERT INTO `onbeat_nodes` VALUES ('shop','left/ad99bb45fd','73bebb0a875dfcb5',30000,'{\"host\":\"host\",\"pid\":18529,\"labels\":{\"zone\":\"a\"},\"capacity\":2.0,\"workers\":16,\"async_workers\":256,\"leaving\":true}',0,'left',1893974400000,1893974400000);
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
INSERT INTO `onbeat_notes` VALUES ('shop','activity','00080718','{\"minutes\":{\"0\":[14,1,2,0,17,400,200],\"1\":[9,0,0,0,9,0,0]},\"slowest\":{\"paced\":0,\"charge\":0,\"twice\":0,\"tick\":0,\"quartz\":0,\"sharded\":0,\"remind\":0,\"downstream\":0,\"overridden\":0,\"everywhere\":0,\"mornings\":0},\"failing\":{\"charge\":1}}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe4706532617/19923df9273','{\"at\":1893974465000,\"by\":\"operator\",\"action\":\"backfill\",\"target\":\"nightly\",\"detail\":\"2 from 2030-01-05T00:00:00+00:00\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe4706532617/2002352a7b3','{\"at\":1893974465000,\"by\":\"operator\",\"action\":\"run now\",\"target\":\"resumable\",\"detail\":\"1b8f9acd9e8daaa401185bfe0972\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/196cfb14882','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"import\",\"target\":\"backup\",\"detail\":\"added\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/1979e2aaab0','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"drain\",\"target\":\"left\",\"detail\":null}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/1988d89183c','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"override\",\"target\":\"overridden\",\"detail\":\"every 45s (UTC); require zone=a\"}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/199fd79046a','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"pause group\",\"target\":\"grouped\",\"detail\":null}');
INSERT INTO `onbeat_notes` VALUES ('shop','changes','fe47065423ff/20034d76902','{\"at\":1893974400000,\"by\":\"operator\",\"action\":\"pause\",\"target\":\"paused\",\"detail\":null}');
INSERT INTO `onbeat_notes` VALUES ('shop','placement','map','{\"inputs\":\"858444ac6b5f42e2\",\"tags\":[\"bae5e43f2087c844\"],\"owners\":{\"sharded\":[0,0]}}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/remind','key/customer 7','{\"count\":2}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/sharded','shard/0','{\"count\":2}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/sharded','shard/1','{\"count\":2}');
INSERT INTO `onbeat_notes` VALUES ('shop','state/tick','shard/0','{\"count\":3}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','guard','{\"writers\":{\"bfca81ad4f2b5653\":1,\"bae5e43f2087c844\":9}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/07','{\"jobs\":{\"downstream\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/10','{\"jobs\":{\"sharded\":{\"outcomes\":{\"succeeded\":6},\"duration\":[[6,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[6,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/12','{\"jobs\":{\"tick\":{\"outcomes\":{\"succeeded\":3},\"duration\":[[3,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[3,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/13','{\"jobs\":{\"remind\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/18','{\"jobs\":{\"everywhere\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/42','{\"jobs\":{\"overridden\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974445000,\"touched\":1893974446000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/43','{\"jobs\":{\"twice\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974405000,\"touched\":1893974406200}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/44','{\"jobs\":{\"mornings\":{\"outcomes\":{\"succeeded\":1},\"duration\":[[1,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[1,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/46','{\"jobs\":{\"paced\":{\"outcomes\":{\"succeeded\":3},\"duration\":[[3,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[3,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974450000,\"touched\":1893974451000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/48','{\"jobs\":{\"quartz\":{\"outcomes\":{\"succeeded\":2},\"duration\":[[2,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,0,0,0,0,0,0,0,0],0],\"last_success\":1893974460000,\"touched\":1893974461000}}}');
INSERT INTO `onbeat_notes` VALUES ('shop','tallies','jobs/52','{\"jobs\":{\"charge\":{\"outcomes\":{\"retried\":2,\"succeeded\":1,\"failed\":1},\"duration\":[[4,0,0,0,0,0,0,0,0,0],0],\"lateness\":[[2,0,2,0,0,0,0,0,0,0],400],\"last_success\":1893974400200,\"incidents\":{\"failed\":[1,1893974440200,\"1a2b44f0bf5dca4820216a5c79f0\",\"ValueError: the card is stolen\"]},\"touched\":1893974451000}}}');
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
  `lane` varchar(300) NOT NULL,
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
  KEY `onbeat_runs_by_job` (`namespace`,`job`,`due`,`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_nopad_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `onbeat_runs` DISABLE KEYS */;
INSERT INTO `onbeat_runs` VALUES ('shop','1a2b44f0c1606d5c3912eba49894','charge',1893974480000,'task/5/0/light/=charge',1893974480000,'pending',0,1,'3',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{\"order\":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1a2b44f0c2d15fdb94dc4d638587','charge',1893974450000,'task/0/0/light/=charge',1893974490000,'pending',0,1,NULL,1,1,0,14,NULL,NULL,NULL,'ValueError: the card is expired','Traceback (most recent call last):\n  File \"shop.py\", line 62, in charge\n    raise ValueError(f\"the card is {card}\")\nValueError: the card is expired\n',1,1,'{\"order\":4,\"card\":\"expired\"}',NULL,0,'{\"attempts\":[[1,\"killed\",1893974450000,1893974450000,\"ValueError: the card is expired\"]]}',NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1a2b44f0c33cacb04c89aaca3bc9','export',1893974400000,'task/0/0/light/=export',1893974400000,'running',0,1,'all',1,1,0,2,'killed/f63fdeadc5',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1a2b44f1d21374b4d9858d4bfe1d','export',1893974464000,'task/0/0/light/=export',1893974464000,'pending',0,1,'all',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1b8f9acc6601342874d84a44bc3b','fragile',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO `onbeat_runs` VALUES ('shop','1b8f9acc6602159f9266d71f6332','resumable',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,1,1,0,15,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
/*!40000 ALTER TABLE `onbeat_runs` ENABLE KEYS */;
DROP TABLE IF EXISTS `shedlock`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `shedlock` (
  `name` varchar(64) NOT NULL,
  `lock_until` timestamp(3) NOT NULL,
  `locked_at` timestamp(3) NOT NULL DEFAULT current_timestamp(3),
  `locked_by` varchar(255) NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;

/*!40000 ALTER TABLE `shedlock` DISABLE KEYS */;
INSERT INTO `shedlock` VALUES ('year end','2036-12-23 21:43:33.565','2026-12-26 21:43:33.562','onbeat:host:18529:190539d29f2b4bfb');
/*!40000 ALTER TABLE `shedlock` ENABLE KEYS */;
/*!40103 SET TIME_ZONE=@OLD_TIME_ZONE */;

/*!40101 SET SQL_MODE=@OLD_SQL_MODE */;
/*!40014 SET FOREIGN_KEY_CHECKS=@OLD_FOREIGN_KEY_CHECKS */;
/*!40014 SET UNIQUE_CHECKS=@OLD_UNIQUE_CHECKS */;
/*!40101 SET CHARACTER_SET_CLIENT=@OLD_CHARACTER_SET_CLIENT */;
/*!40101 SET CHARACTER_SET_RESULTS=@OLD_CHARACTER_SET_RESULTS */;
/*!40101 SET COLLATION_CONNECTION=@OLD_COLLATION_CONNECTION */;
/*!40111 SET SQL_NOTES=@OLD_SQL_NOTES */;

