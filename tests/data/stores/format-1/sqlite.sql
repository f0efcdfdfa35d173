BEGIN TRANSACTION;
CREATE TABLE onbeat_counters (
    namespace text NOT NULL,
    name text NOT NULL,
    value integer NOT NULL,
    PRIMARY KEY (namespace, name)
) WITHOUT ROWID;
INSERT INTO "onbeat_counters" VALUES('shop','jobs',20);
INSERT INTO "onbeat_counters" VALUES('shop','revision',6);
INSERT INTO "onbeat_counters" VALUES('shop','runs',21);
INSERT INTO "onbeat_counters" VALUES('shop','token',18);
CREATE TABLE onbeat_declarations (
    namespace text NOT NULL,
    manifest text NOT NULL,
    job text NOT NULL,
    definition text NOT NULL,
    PRIMARY KEY (namespace, manifest, job)
) WITHOUT ROWID;
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','charge','{"schedule":{},"failover":true,"retries":1,"backoff":40000,"parameters":[["order",true],["card",false]]}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','downstream','{"schedule":{"kind":"none"},"grace":60000,"after":"sharded"}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','everywhere','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"grace":60000,"placement":{"shards":"per-node"}}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','export','{"schedule":{},"failover":true,"parameters":[]}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','fragile','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','grouped','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"group":"grouped","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','monthly','{"schedule":{"kind":"calendar","months":1,"start_ms":1893974400000,"timezone":"UTC"},"grace":60000,"aliases":["old name"]}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','mornings','{"schedule":{"between":["00:00","12:00"],"interval_ms":60000,"kind":"daily","timezone":"UTC","weekdays":"MON-SUN"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','nightly','{"schedule":{"dialect":"unix","expression":"0 3 * * *","kind":"cron","timezone":"UTC"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','old name','{"schedule":{},"alias_of":"monthly"}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','overridden','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"group":"overridden","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','paced','{"schedule":{"interval_ms":25000,"kind":"every","mode":"after-finish","times":4},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','paused','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"group":"paused","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','quartz','{"schedule":{"dialect":"spring","exclude":[{"kind":"any","parts":[{"kind":"dates","timezone":"Asia/Tokyo","values":["2030-12-25"]},{"kind":"weekdays","timezone":"Asia/Tokyo","values":["SUN"]}]}],"expression":"0/30 * * ? * MON","kind":"cron","timezone":"Asia/Tokyo"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','remind','{"schedule":{},"failover":true,"parameters":[["customer",true]]}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','resumable','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"failover":true,"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','sharded','{"schedule":{"interval_ms":30000,"kind":"every","mode":"grid"},"grace":60000,"placement":{"shards":["{\"region\":\"eu\"}","{\"region\":\"us\"}"],"prefer":{"zone":["a"]}},"hooks":["after"]}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','tick','{"schedule":{"interval_ms":20000,"kind":"every","mode":"grid"},"missed":"all","group":"clock","description":"é🕗","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','73bebb0a875dfcb5','twice','{"schedule":{"kind":"union","parts":[{"instant_ms":1893974405000,"kind":"at"},{"instant_ms":1893974495000,"kind":"at"}]},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','stored-287536ac3d521b22','backup','{"table":{"command":"true","env":{"MODE":"full"},"every":"1m"},"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"stored\":\"024ea7dd5e875432\",\"command\":\"true\"}"}');
CREATE TABLE onbeat_format (
    id integer NOT NULL PRIMARY KEY,
    version integer NOT NULL,
    oldest_reader integer NOT NULL
);
INSERT INTO "onbeat_format" VALUES(1,1,1);
CREATE TABLE onbeat_history (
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
INSERT INTO "onbeat_history" VALUES('shop','1b8f9abdc00ff252d80c9e181d2c','paced',1893974400000,'window/0/0/light/threads',1893974400000,'succeeded',0,1,NULL,0,1,0,1,'left/ad99bb45fd',1893974400000,1893974400000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"pace"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1a2b44efa78f5e4b302847aac5cb','charge',1893974480000,'task/0/0/light/=charge',1893974480000,'cancelled',0,1,'3',1,0,0,0,NULL,NULL,1893974400000,'replaced by a later enqueue of its key',NULL,1,0,'{"order":0}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1a2b44efa6d35f6c2bb2ca75e949','charge',1893974400000,'task/0/0/light/=charge',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/f63fdeadc5',1893974400200,1893974400200,NULL,NULL,1,0,'{"order":1}','{"charged":1}',0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9abef88fdc9882d49d55336d','twice',1893974405000,'window/0/0/light/threads',1893974405000,'succeeded',0,1,NULL,0,1,0,3,'killed/f63fdeadc5',1893974405000,1893974405000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac2a20ffdd78afcce32f20e','tick',1893974420000,'window/0/0/light/threads',1893974420000,'succeeded',0,1,NULL,0,1,0,4,'killed/f63fdeadc5',1893974420000,1893974420000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac3da8fe1ec1cebb0074493','paced',1893974425000,'window/0/0/light/threads',1893974425000,'succeeded',0,1,NULL,0,1,0,5,'killed/f63fdeadc5',1893974425000,1893974425000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"pace"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac513080fec8c05ed655c30','quartz',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,6,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130bc95fc7b8ca189632','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',0,2,NULL,0,1,0,6,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"1893974400000/1893974430000","parts":3,"began":1893974430000,"reports":true,"parameter":"{\"region\":\"eu\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130aaf588d86e7cd83fd','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',1,2,NULL,0,1,0,6,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"1893974400000/1893974430000","parts":3,"began":1893974430000,"reports":true,"parameter":"{\"region\":\"us\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130034fbe305d2743391','remind',1893974430000,'task/0/0/light/=remind',1893974430000,'succeeded',0,1,'customer 7',1,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,'{"customer":"Ann"}',NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130fd879207157bfdca9','sharded',1893974430000,'window/0/0/light/=sharded',1893974430000,'succeeded',-1,2,NULL,0,1,0,8,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"1893974400000/1893974430000","parts":3,"began":1893974430000,"reports":true,"shard":0,"hook":"after"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac513027a1a1295d99bafe3','downstream',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,9,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac7840c41e6decc3bb5a5fc','tick',1893974440000,'window/0/0/light/threads',1893974440000,'succeeded',0,1,NULL,0,1,0,10,'killed/f63fdeadc5',1893974440000,1893974440000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1a2b44efa71e993ecf85d7a4e9bd','charge',1893974400000,'task/0/0/light/=charge',1893974440200,'failed',0,1,'2',1,2,0,11,'killed/f63fdeadc5',1893974440200,1893974440200,'ValueError: the card is stolen','Traceback (most recent call last):
  File "shop.py", line 62, in charge
    raise ValueError(f"the card is {card}")
ValueError: the card is stolen
',1,2,'{"order":2,"card":"stolen"}',NULL,1,'{"attempts":[[1,"killed",1893974400200,1893974400200,"ValueError: the card is stolen"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac8bc8a72d4777d7e94fa86','overridden',1893974445000,'window/0/0/light/=overridden',1893974445000,'succeeded',0,1,NULL,0,1,0,12,'killed/f63fdeadc5',1893974445000,1893974445000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac9f501eceb2d494e2c4366','paced',1893974450000,'window/0/0/light/threads',1893974450000,'succeeded',0,1,NULL,0,1,0,13,'killed/f63fdeadc5',1893974450000,1893974450000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"pace"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc660ea45ebeb12a7d8a13','everywhere',1893974460000,'window:pinned:bae5e43f2087c844/0/0/light/threads',1893974460000,'succeeded',1436377925,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"window":"1893974400000/1893974460000","shard":0}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6604777ff10d4287e001','mornings',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6600b35027dff44afb56','quartz',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6605db4b2672b3b80d35','tick',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc660e719c89402fc12f3c','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',0,2,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"1893974400006/1893974460000","parts":3,"began":1893974460000,"reports":true,"parameter":"{\"region\":\"eu\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6604263ae47499087bd4','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',1,2,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"1893974400006/1893974460000","parts":3,"began":1893974460000,"reports":true,"parameter":"{\"region\":\"us\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc660e3b051cfb2e73ff88','sharded',1893974460000,'window/0/0/light/=sharded',1893974460000,'succeeded',-1,2,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"1893974400006/1893974460000","parts":3,"began":1893974460000,"reports":true,"shard":0,"hook":"after"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc660c96587330664c8547','remind',1893974460000,'task/0/0/light/=remind',1893974460000,'succeeded',0,1,'customer 7',1,1,0,17,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,'{"customer":"Ann"}',NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6600fbb07aa4cf5ce21f','downstream',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,18,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
CREATE TABLE onbeat_jobs (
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
INSERT INTO "onbeat_jobs" VALUES('shop','charge','{"definition":"{\"schedule\":{},\"failover\":true,\"retries\":1,\"backoff\":40000,\"parameters\":[[\"order\",true],[\"card\",false]]}","seen":["cfde38d437b80a6d"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','downstream','{"definition":"{\"schedule\":{\"kind\":\"none\"},\"grace\":60000,\"after\":\"sharded\"}","seen":["6489d2fda26e4ee8"],"adopted":1893974400000,"choices":{}}',1893974400010,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','everywhere','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":\"per-node\"}}","seen":["a625010bcdcea4f6"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974460000,1893974520000,'{"type":"position","split":"6af1aadc8f205f5a"}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','export','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[]}","seen":["66d441d2691eae5b"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','fragile','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000}","seen":["664d7c602a4867ed"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974460000,1893974520000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','grouped','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"grouped\",\"grace\":60000}","seen":["9f5dcf70a2997821"],"adopted":1893974400000,"choices":{},"paused":{"by":"operator","at":1893974400000}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','monthly','{"definition":"{\"schedule\":{\"kind\":\"calendar\",\"months\":1,\"start_ms\":1893974400000,\"timezone\":\"UTC\"},\"grace\":60000,\"aliases\":[\"old name\"]}","seen":["be0cb9a752eda970"],"adopted":1893974400000,"choices":{},"former":["old name"]}',1893974400000,1893974400000,1896652800000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','mornings','{"definition":"{\"schedule\":{\"between\":[\"00:00\",\"12:00\"],\"interval_ms\":60000,\"kind\":\"daily\",\"timezone\":\"UTC\",\"weekdays\":\"MON-SUN\"},\"grace\":60000}","seen":["c07cecfcbd4720ab"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974460000,1893974520000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','nightly','{"definition":"{\"schedule\":{\"dialect\":\"unix\",\"expression\":\"0 3 * * *\",\"kind\":\"cron\",\"timezone\":\"UTC\"},\"grace\":60000}","seen":["7eb5f4f617da0f1a"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974400000,1893974465000,'{"type":"backfill","after":1893801599999,"until":1893974399999,"request":"backfill by operator","schedule":{"dialect":"unix","expression":"0 3 * * *","kind":"cron","timezone":"UTC"}}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','overridden','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"overridden\",\"grace\":60000}","seen":["fafcd5f9afbf5ee8"],"adopted":1893974400000,"gap":{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"until":1893974400000,"reason":"the schedule changed","owed_until":1893974400000},"choices":{"override":{"schedule":{"interval_ms":45000,"kind":"every","mode":"grid"},"stamp":{"by":"operator","at":1893974400000}},"relocation":{"stamp":{"by":"operator","at":1893974400000},"require":{"zone":["a"]}}}}',1893974400001,1893974445000,1893974490000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','paced','{"definition":"{\"schedule\":{\"interval_ms\":25000,\"kind\":\"every\",\"mode\":\"after-finish\",\"times\":4},\"grace\":60000}","seen":["3d8b230ed54f0af8"],"adopted":1893974400000,"choices":{}}',1893974400009,1893974450000,1893974475000,'{"type":"position","schedule":"a89d233b14deb938","since":1893974400000,"fired":3,"due":1893974475000}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','paused','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"group\":\"paused\",\"grace\":60000}","seen":["945f81278c36e109"],"adopted":1893974400000,"choices":{"pause":{"by":"operator","at":1893974400000}},"paused":{"by":"operator","at":1893974400000}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','quartz','{"definition":"{\"schedule\":{\"dialect\":\"spring\",\"exclude\":[{\"kind\":\"any\",\"parts\":[{\"kind\":\"dates\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"2030-12-25\"]},{\"kind\":\"weekdays\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"SUN\"]}]}],\"expression\":\"0/30 * * ? * MON\",\"kind\":\"cron\",\"timezone\":\"Asia/Tokyo\"},\"grace\":60000}","seen":["b1184462f0c3aecf"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974460000,1893974490000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','remind','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"customer\",true]]}","seen":["0b3b0672ddf02dcc"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','resumable','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"failover\":true,\"grace\":60000}","seen":["27858e320606555b"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974460000,1893974465000,'{"type":"runnow","id":"1b8f9acd9e81432de19a8c63129b","due":1893974465000,"request":"run now by operator"}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','sharded','{"definition":"{\"schedule\":{\"interval_ms\":30000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":[\"{\\\"region\\\":\\\"eu\\\"}\",\"{\\\"region\\\":\\\"us\\\"}\"],\"prefer\":{\"zone\":[\"a\"]}},\"hooks\":[\"after\"]}","seen":["8445aae957953903"],"adopted":1893974400000,"choices":{},"downstream":["downstream"]}',1893974400012,1893974460000,1893974490000,'{"type":"position","split":"9728014d240c8c70"}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','tick','{"definition":"{\"schedule\":{\"interval_ms\":20000,\"kind\":\"every\",\"mode\":\"grid\"},\"missed\":\"all\",\"group\":\"clock\",\"description\":\"é🕗\",\"grace\":60000}","seen":["86f0a6ab8de3233f"],"adopted":1893974400000,"choices":{}}',1893974400009,1893974460000,1893974480000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','twice','{"definition":"{\"schedule\":{\"kind\":\"union\",\"parts\":[{\"instant_ms\":1893974405000,\"kind\":\"at\"},{\"instant_ms\":1893974495000,\"kind\":\"at\"}]},\"grace\":60000}","seen":["0e22c2ec603946fc"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974405000,1893974495000,'{"type":"position","schedule":"56b92bb378fed6a1","since":1893974400000,"due":1893974400000}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','backup','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"stored\":\"024ea7dd5e875432\",\"command\":\"true\"}","seen":["96a1a58b47510bdc"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,1893974400000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','remind','{"definition":"{\"schedule\":{\"interval_ms\":30000,\"kind\":\"every\",\"mode\":\"grid\"},\"missed\":\"all\",\"grace\":60000}","seen":[]}',1893974400006,1893974460000,1893974490000,'','customer 7','{"customer":"Ann"}','remind');
CREATE TABLE onbeat_manifests (
    namespace text NOT NULL,
    id text NOT NULL,
    PRIMARY KEY (namespace, id)
) WITHOUT ROWID;
INSERT INTO "onbeat_manifests" VALUES('shop','73bebb0a875dfcb5');
INSERT INTO "onbeat_manifests" VALUES('shop','stored-287536ac3d521b22');
CREATE TABLE onbeat_namespaces (
    name text NOT NULL PRIMARY KEY,
    revision integer NOT NULL,
    controls text NOT NULL
) WITHOUT ROWID;
INSERT INTO "onbeat_namespaces" VALUES('shop',6,'{"groups":{"grouped":{"by":"operator","at":1893974400000}},"standby":{"left":{"by":"operator","at":1893974400000}},"held":["grouped","paused"],"hooks":{"sharded":["after"]},"heirs":{"old name":"monthly"},"placements":{"everywhere":{"shards":"per-node"},"overridden":{"require":{"zone":["a"]}},"sharded":{"shards":2,"prefer":{"zone":["a"]}}}}');
CREATE TABLE onbeat_nodes (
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
INSERT INTO "onbeat_nodes" VALUES('shop','killed/f63fdeadc5','73bebb0a875dfcb5',30000,'{"host":"host","pid":18529,"labels":{"zone":"a"},"capacity":2,"workers":16,"async_workers":256}',0,'alive',1893974400000,1893974460000);
INSERT INTO "onbeat_nodes" VALUES('shop','left/ad99bb45fd','73bebb0a875dfcb5',30000,'{"host":"host","pid":18529,"labels":{"zone":"a"},"capacity":2.0,"workers":16,"async_workers":256,"leaving":true}',0,'left',1893974400000,1893974400000);
CREATE TABLE onbeat_notes (
    namespace text NOT NULL,
    topic text NOT NULL,
    "key" text NOT NULL,
    "text" text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
);
INSERT INTO "onbeat_notes" VALUES('shop','tallies','guard','{"writers":{"bfca81ad4f2b5653":1,"bae5e43f2087c844":9}}');
INSERT INTO "onbeat_notes" VALUES('shop','activity','00080718','{"minutes":{"0":[14,1,2,0,17,400,200],"1":[9,0,0,0,9,0,0]},"slowest":{"paced":0,"charge":0,"twice":0,"tick":0,"quartz":0,"sharded":0,"remind":0,"downstream":0,"overridden":0,"everywhere":0,"mornings":0},"failing":{"charge":1}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/46','{"jobs":{"paced":{"outcomes":{"succeeded":3},"duration":[[3,0,0,0,0,0,0,0,0,0],0],"lateness":[[3,0,0,0,0,0,0,0,0,0],0],"last_success":1893974450000,"touched":1893974451000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/2008f08d3f3','{"at":1893974400000,"by":"operator","action":"pause","target":"paused","detail":null}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/199c573be09','{"at":1893974400000,"by":"operator","action":"pause group","target":"grouped","detail":null}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/1988c21673a','{"at":1893974400000,"by":"operator","action":"override","target":"overridden","detail":"every 45s (UTC); require zone=a"}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/197a3379772','{"at":1893974400000,"by":"operator","action":"drain","target":"left","detail":null}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/196079f92c1','{"at":1893974400000,"by":"operator","action":"import","target":"backup","detail":"added"}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/52','{"jobs":{"charge":{"outcomes":{"retried":2,"succeeded":1,"failed":1},"duration":[[4,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,2,0,0,0,0,0,0,0],400],"last_success":1893974400200,"incidents":{"failed":[1,1893974440200,"1a2b44efa71e993ecf85d7a4e9bd","ValueError: the card is stolen"]},"touched":1893974451000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/43','{"jobs":{"twice":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974405000,"touched":1893974406200}}}');
INSERT INTO "onbeat_notes" VALUES('shop','state/tick','shard/0','{"count":3}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/12','{"jobs":{"tick":{"outcomes":{"succeeded":3},"duration":[[3,0,0,0,0,0,0,0,0,0],0],"lateness":[[3,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','placement','map','{"inputs":"858444ac6b5f42e2","tags":["bae5e43f2087c844"],"owners":{"sharded":[0,0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','state/sharded','shard/0','{"count":2}');
INSERT INTO "onbeat_notes" VALUES('shop','state/sharded','shard/1','{"count":2}');
INSERT INTO "onbeat_notes" VALUES('shop','state/remind','key/customer 7','{"count":2}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/07','{"jobs":{"downstream":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/10','{"jobs":{"sharded":{"outcomes":{"succeeded":6},"duration":[[6,0,0,0,0,0,0,0,0,0],0],"lateness":[[6,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/13','{"jobs":{"remind":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/48','{"jobs":{"quartz":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/42','{"jobs":{"overridden":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974445000,"touched":1893974446000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/18','{"jobs":{"everywhere":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/44','{"jobs":{"mornings":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','locks','{"locks":{"till":{"acquired":1,"held":[[1,0,0,0,0,0,0,0,0,0],1],"last_acquired":1893974460000,"taker":"killed","streak":1,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe4706532617/20034d7a704','{"at":1893974465000,"by":"operator","action":"run now","target":"resumable","detail":"1b8f9acd9e81432de19a8c63129b"}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe4706532617/199d157ff45','{"at":1893974465000,"by":"operator","action":"backfill","target":"nightly","detail":"2 from 2030-01-05T00:00:00+00:00"}');
CREATE TABLE onbeat_runs (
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
INSERT INTO "onbeat_runs" VALUES('shop','1a2b44efa7d7011e855e7c025723','charge',1893974480000,'task/5/0/light/=charge',1893974480000,'pending',0,1,'3',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"order":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1a2b44efa886de220bdc22c44607','export',1893974400000,'task/0/0/light/=export',1893974400000,'running',0,1,'all',1,1,0,2,'killed/f63fdeadc5',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1a2b44efa856e393e0cc54957521','charge',1893974450000,'task/0/0/light/=charge',1893974490000,'pending',0,1,NULL,1,1,0,14,NULL,NULL,NULL,'ValueError: the card is expired','Traceback (most recent call last):
  File "shop.py", line 62, in charge
    raise ValueError(f"the card is {card}")
ValueError: the card is expired
',1,1,'{"order":4,"card":"expired"}',NULL,0,'{"attempts":[[1,"killed",1893974450000,1893974450000,"ValueError: the card is expired"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1b8f9acc6601342874d84a44bc3b','fragile',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,0,1,0,15,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1b8f9acc6602159f9266d71f6332','resumable',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,1,1,0,15,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1a2b44f00e5727da0e794921ab4e','export',1893974464000,'task/0/0/light/=export',1893974464000,'pending',0,1,'all',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,NULL,NULL,NULL);
CREATE TABLE "shedlock" ("name" VARCHAR(64) NOT NULL, "lock_until" TIMESTAMP NOT NULL, "locked_at" TIMESTAMP NOT NULL, "locked_by" VARCHAR(255) NOT NULL, PRIMARY KEY ("name"));
INSERT INTO "shedlock" VALUES('year end','2036-12-23 21:43:26.299','2026-12-26 21:43:26.295','onbeat:host:18529:adc95dcc0ca50f29');
CREATE INDEX onbeat_jobs_waking ON onbeat_jobs (namespace, schedule_of, wake_at)
    WHERE wake_at IS NOT NULL;
CREATE INDEX onbeat_jobs_listed ON onbeat_jobs (namespace, schedule_of, name);
CREATE INDEX onbeat_runs_waiting ON onbeat_runs (namespace, lane, ready_at)
    WHERE state = 'pending';
CREATE INDEX onbeat_runs_held ON onbeat_runs (namespace, node)
    WHERE node IS NOT NULL;
CREATE INDEX onbeat_runs_by_job ON onbeat_runs (namespace, job, due, id)
    WHERE shards > 0;
CREATE UNIQUE INDEX onbeat_runs_by_key ON onbeat_runs (namespace, job, "key", state)
    WHERE "key" IS NOT NULL;
CREATE INDEX onbeat_history_by_job ON onbeat_history (namespace, job, state, due, id)
    WHERE shards > 0;
CREATE INDEX onbeat_history_by_state ON onbeat_history (namespace, state, due, id)
    WHERE windows > 0;
CREATE INDEX onbeat_history_by_age ON onbeat_history (namespace, dead_letter, finished)
    WHERE finished IS NOT NULL;
COMMIT;
