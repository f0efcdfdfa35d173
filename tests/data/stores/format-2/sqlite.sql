BEGIN TRANSACTION;
CREATE TABLE onbeat_counters (
    namespace text NOT NULL,
    name text NOT NULL,
    value integer NOT NULL,
    PRIMARY KEY (namespace, name)
) WITHOUT ROWID;
INSERT INTO "onbeat_counters" VALUES('bank','token',5);
INSERT INTO "onbeat_counters" VALUES('shop','token',19);
CREATE TABLE onbeat_declarations (
    namespace text NOT NULL,
    manifest text NOT NULL,
    job text NOT NULL,
    definition text NOT NULL,
    PRIMARY KEY (namespace, manifest, job)
) WITHOUT ROWID;
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','early','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"grace":60000,"jitter":2000}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','fetch','{"schedule":{},"failover":true,"parameters":[]}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','late','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"retries":1,"backoff":40000,"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','onboard','{"schedule":{},"failover":true,"parameters":[],"keep_logs":true}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','orders','{"schedule":{"dialect":"celery","expression":"0 0 1-7 * mon","kind":"cron","timezone":"UTC"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','plain','{"schedule":{},"failover":true,"parameters":[["label",true]]}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','post','{"schedule":{},"failover":true,"retries":1,"backoff":90000,"parameters":[["account",true],["cents",true]],"partition":"{account}","ordered":true}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','reconcile','{"schedule":{"kind":"none"},"grace":60000,"after":["early","late"]}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','square','{"schedule":{},"failover":true,"parameters":[["number",true]]}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','sync','{"schedule":{},"failover":true,"parameters":[["account",true]],"rate":[2,100000],"partition":"{account}"}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','tell','{"schedule":{},"failover":true,"parameters":[["run_id",true]]}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','total','{"schedule":{},"failover":true,"parameters":[]}');
INSERT INTO "onbeat_declarations" VALUES('bank','296069743103f7ea','wire','{"schedule":{},"parameters":[],"on_failure":"tell","keep_logs":true}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','charge','{"schedule":{},"failover":true,"retries":1,"backoff":40000,"parameters":[["order",true],["card",false]]}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','double','{"schedule":{},"failover":true,"parameters":[["number",true]]}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','downstream','{"schedule":{"kind":"none"},"grace":60000,"after":"sharded"}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','everywhere','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"grace":60000,"placement":{"shards":"per-node"}}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','export','{"schedule":{},"failover":true,"parameters":[]}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','fragile','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','grouped','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"group":"grouped","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','monthly','{"schedule":{"kind":"calendar","months":1,"start_ms":1893974400000,"timezone":"UTC"},"grace":60000,"aliases":["old name"]}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','mornings','{"schedule":{"between":["00:00","12:00"],"interval_ms":60000,"kind":"daily","timezone":"UTC","weekdays":"MON-SUN"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','nightly','{"schedule":{"dialect":"unix","expression":"0 3 * * *","kind":"cron","timezone":"UTC"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','old name','{"schedule":{},"alias_of":"monthly"}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','overridden','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"group":"overridden","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','paced','{"schedule":{"interval_ms":25000,"kind":"every","mode":"after-finish","times":4},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','paused','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"group":"paused","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','quartz','{"schedule":{"dialect":"spring","exclude":[{"kind":"any","parts":[{"kind":"dates","timezone":"Asia/Tokyo","values":["2030-12-25"]},{"kind":"weekdays","timezone":"Asia/Tokyo","values":["SUN"]}]}],"expression":"0/30 * * ? * MON","kind":"cron","timezone":"Asia/Tokyo"},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','remind','{"schedule":{},"failover":true,"parameters":[["customer",true]]}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','resumable','{"schedule":{"interval_ms":60000,"kind":"every","mode":"grid"},"failover":true,"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','sharded','{"schedule":{"interval_ms":30000,"kind":"every","mode":"grid"},"grace":60000,"placement":{"shards":["{\"region\":\"eu\"}","{\"region\":\"us\"}"],"prefer":{"zone":["a"]}},"hooks":["after"]}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','tick','{"schedule":{"interval_ms":20000,"kind":"every","mode":"grid"},"missed":"all","group":"clock","description":"é🕗","grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','46245469018f76dd','twice','{"schedule":{"kind":"union","parts":[{"instant_ms":1893974405000,"kind":"at"},{"instant_ms":1893974495000,"kind":"at"}]},"grace":60000}');
INSERT INTO "onbeat_declarations" VALUES('shop','stored-287536ac3d521b22','backup','{"table":{"command":"true","env":{"MODE":"full"},"every":"1m"},"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"stored\":\"024ea7dd5e875432\",\"command\":\"true\"}"}');
CREATE TABLE onbeat_format (
    id integer NOT NULL PRIMARY KEY,
    version integer NOT NULL,
    oldest_reader integer NOT NULL
);
INSERT INTO "onbeat_format" VALUES(1,2,2);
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
INSERT INTO "onbeat_history" VALUES('shop','1b8f9abdc00fef252d80c9e181d2c','paced',1893974400000,'window/0/0/light/threads',1893974400000,'succeeded',0,1,NULL,0,1,0,1,'left/ad99bb45fd',1893974400000,1893974400000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"pace"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1a2d04fc8e350f40dd3ff650a715b','charge',1893974480000,'task/0/0/light/=charge',1893974480000,'cancelled',0,1,'3',1,0,0,0,NULL,NULL,1893974400000,'replaced by a later enqueue of its key',NULL,1,0,'{"order":0}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1a2d04fc8e14f2889809d48908aed','charge',1893974400000,'task/0/0/light/=charge',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/f63fdeadc5',1893974400200,1893974400200,NULL,NULL,1,0,'{"order":1}','{"charged":1}',0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9abef88c0f4edd9b3fdd78afc','twice',1893974405000,'window/0/0/light/threads',1893974405000,'succeeded',0,1,NULL,0,1,0,3,'killed/f63fdeadc5',1893974405000,1893974405000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac2a20830fec8c05ed655c30','tick',1893974420000,'window/0/0/light/threads',1893974420000,'succeeded',0,1,NULL,0,1,0,5,'killed/f63fdeadc5',1893974420000,1893974420000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac3da80d34fbe305d2743391','paced',1893974425000,'window/0/0/light/threads',1893974425000,'succeeded',0,1,NULL,0,1,0,6,'killed/f63fdeadc5',1893974425000,1893974425000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"pace"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130f9d879207157bfdca9','quartz',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130a07e95ccda5c4eb63b','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',0,2,NULL,0,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"cf169e4f/1893974400000/1893974430000","parts":3,"began":1893974430000,"reports":true,"parameter":"{\"region\":\"eu\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac51307ad99bafe364fa2963','sharded',1893974430000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974430000,'succeeded',1,2,NULL,0,1,0,7,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"cf169e4f/1893974400000/1893974430000","parts":3,"began":1893974430000,"reports":true,"parameter":"{\"region\":\"us\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac5130866e7f46d5226f31b3','remind',1893974430000,'task/0/0/light/=remind',1893974430000,'succeeded',0,1,'customer 7',1,1,0,8,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,'{"customer":"Ann"}',NULL,0,'{"turn":"catch-up","key":"customer 7"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac513098e1be510fe45cfc1d','sharded',1893974430000,'window/0/0/light/=sharded',1893974430000,'succeeded',-1,2,NULL,0,1,0,9,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"cf169e4f/1893974400000/1893974430000","parts":3,"began":1893974430000,"reports":true,"shard":0,"hook":"after"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac51302a31e99ee5f67655d5','downstream',1893974430000,'window/0/0/light/threads',1893974430000,'succeeded',0,1,NULL,0,1,0,10,'killed/f63fdeadc5',1893974430000,1893974430000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac7840774287e001163d9ca1','tick',1893974440000,'window/0/0/light/threads',1893974440000,'succeeded',0,1,NULL,0,1,0,11,'killed/f63fdeadc5',1893974440000,1893974440000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1a2d04fc8e14f2892b43ab2537ead','charge',1893974400000,'task/0/0/light/=charge',1893974440200,'failed',0,1,'2',1,2,0,12,'killed/f63fdeadc5',1893974440200,1893974440200,'ValueError: the card is stolen','Traceback (most recent call last):
  File "shop.py", line 62, in charge
    raise ValueError(f"the card is {card}")
ValueError: the card is stolen
',1,2,'{"order":2,"card":"stolen"}',NULL,1,'{"attempts":[[1,"killed",1893974400200,1893974400200,"ValueError: the card is stolen"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac8bc840263ae47499087bd4','overridden',1893974445000,'window/0/0/light/=overridden',1893974445000,'succeeded',0,1,NULL,0,1,0,13,'killed/f63fdeadc5',1893974445000,1893974445000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9ac9f5019c6ce938b96587330','paced',1893974450000,'window/0/0/light/threads',1893974450000,'succeeded',0,1,NULL,0,1,0,14,'killed/f63fdeadc5',1893974450000,1893974450000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"pace"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6603b2e73ff883b40bf95','everywhere',1893974460000,'window:pinned:bae5e43f2087c844/0/0/light/threads',1893974460000,'succeeded',1436377925,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"window":"11c209b4/1893974400000/1893974460000","shard":0}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6600ffbb07aa4cf5ce21f','mornings',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc66029b1205e3a110ded09','quartz',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6600024bfef378c19bfb6','tick',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"turn":"catch-up"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc660e734dc511cb6c977a2','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',0,2,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"cf169e4f/1893974400006/1893974460000","parts":3,"began":1893974460000,"reports":true,"parameter":"{\"region\":\"eu\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6603689139a0f5d5b1453','sharded',1893974460000,'window:placed:bae5e43f2087c844/0/0/light/=sharded',1893974460000,'succeeded',1,2,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"cf169e4f/1893974400006/1893974460000","parts":3,"began":1893974460000,"reports":true,"parameter":"{\"region\":\"us\"}"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc66057eff8ca7abc472f71','sharded',1893974460000,'window/0/0/light/=sharded',1893974460000,'succeeded',-1,2,NULL,0,1,0,17,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["downstream"],"window":"cf169e4f/1893974400006/1893974460000","parts":3,"began":1893974460000,"reports":true,"shard":0,"hook":"after"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc6605b65037aea41e0ff22','remind',1893974460000,'task/0/0/light/=remind',1893974460000,'succeeded',0,1,'customer 7',1,1,0,18,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,'{"customer":"Ann"}',NULL,0,'{"turn":"catch-up","key":"customer 7"}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('shop','1b8f9acc66053b21e8be65cd24303','downstream',1893974460000,'window/0/0/light/threads',1893974460000,'succeeded',0,1,NULL,0,1,0,19,'killed/f63fdeadc5',1893974460000,1893974460000,NULL,NULL,1,0,NULL,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('bank','1a2d04fca5d6f4a49ca06cc5672f2','plain',1893974400000,'task/0/0/light/=plain',1893974400000,'succeeded',0,1,'welcome',1,1,0,1,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{"label":"unique"}',NULL,0,'{"unique_for":86400000}',NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('bank','1b8f9abdc00300e4c1839-0000000','square',1893974400000,'task/0/0/light/=square',1893974400000,'succeeded',0,1,NULL,1,1,0,1,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{"number":0}','0',0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('bank','1a2d04fca5264c47232321a18c722','sync',1893974400000,'~syncatask:partitioned/0/0/light/=sync',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{"account":"a"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('bank','1a2d04fca5332271cf921379ddc47','sync',1893974400000,'~syncatask:partitioned/0/0/light/=sync',1893974400000,'succeeded',0,1,NULL,1,1,0,2,'killed/6e3ad8d43d',1893974400200,1893974400200,NULL,NULL,1,0,'{"account":"a"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('bank','1b8f9abdc00300e4c1839-0000001','square',1893974440000,'task/0/0/light/=square',1893974440000,'succeeded',0,1,NULL,1,1,0,3,'killed/6e3ad8d43d',1893974440000,1893974440000,NULL,NULL,1,0,'{"number":1}','1',0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_history" VALUES('bank','1b8f9acca05e3b78266b1d6b3a910','early',1893974460000,'window/0/0/light/threads',1893974460933,'succeeded',0,1,NULL,0,1,0,5,'killed/6e3ad8d43d',1893974460933,1893974460933,NULL,NULL,1,0,NULL,NULL,0,'{"downstream":["reconcile"]}',NULL,NULL,NULL);
CREATE TABLE onbeat_history_blocks (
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
INSERT INTO "onbeat_history_blocks" VALUES('shop','1a2d04fc','1a2d04fc8ea0a9b5f0d80470264b5','1a2d04fc8eb2e6b5a24d52052b529','double',1893974407000,1893974407000,1893974407000,1893974407000,8,107,'["1a2d04fc8ea0a9b5f0d80470264b5","1a2d04fc8ea0a9b6339e16c676dcf","1a2d04fc8ea0a9b6c0c061201fc3d","1a2d04fc8eb2e6b372c3c9fa1852e","1a2d04fc8eb2e6b427b6423fd3f03","1a2d04fc8eb2e6b437876b0e47c43","1a2d04fc8eb2e6b4c409607e2f82e","1a2d04fc8eb2e6b5a24d52052b529"]','{"job":"double","due":1893974407000,"lane":"task/0/0/light/=double","ready_at":1893974407000,"state":"succeeded","failover":true,"attempt":1,"token":4,"node":"killed/f63fdeadc5","started":1893974407000,"finished":1893974407000,"payload":["{\"number\":0}","{\"number\":1}","{\"number\":2}","{\"number\":3}","{\"number\":4}","{\"number\":5}","{\"number\":6}","{\"number\":7}"],"result":["0","2","4","6","8","10","12","14"]}');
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
INSERT INTO "onbeat_jobs" VALUES('shop','double','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"number\",true]]}","seen":["6f1b670b1473dde3"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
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
INSERT INTO "onbeat_jobs" VALUES('shop','quartz','{"definition":"{\"schedule\":{\"dialect\":\"spring\",\"exclude\":[{\"kind\":\"any\",\"parts\":[{\"kind\":\"dates\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"2030-12-25\"]},{\"kind\":\"weekdays\",\"timezone\":\"Asia/Tokyo\",\"values\":[\"SUN\"]}]}],\"expression\":\"0/30 * * ? * MON\",\"kind\":\"cron\",\"timezone\":\"Asia/Tokyo\"},\"grace\":60000}","seen":["b1184462f0c3aecf"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974460000,1893974490000,'{"type":"position","offsets":[["Asia/Tokyo",32400000]]}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','remind','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"customer\",true]]}","seen":["0b3b0672ddf02dcc"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','resumable','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"failover\":true,\"grace\":60000}","seen":["27858e320606555b"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974460000,1893974465000,'{"type":"runnow","id":"1b8f9acd9e80b97b35271164b2b8e","due":1893974465000,"request":"run now by operator"}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','sharded','{"definition":"{\"schedule\":{\"interval_ms\":30000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"placement\":{\"shards\":[\"{\\\"region\\\":\\\"eu\\\"}\",\"{\\\"region\\\":\\\"us\\\"}\"],\"prefer\":{\"zone\":[\"a\"]}},\"hooks\":[\"after\"]}","seen":["8445aae957953903"],"adopted":1893974400000,"choices":{},"downstream":["downstream"]}',1893974400012,1893974460000,1893974490000,'{"type":"position","split":"9728014d240c8c70"}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','tick','{"definition":"{\"schedule\":{\"interval_ms\":20000,\"kind\":\"every\",\"mode\":\"grid\"},\"missed\":\"all\",\"group\":\"clock\",\"description\":\"é🕗\",\"grace\":60000}","seen":["86f0a6ab8de3233f"],"adopted":1893974400000,"choices":{}}',1893974400009,1893974460000,1893974480000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','twice','{"definition":"{\"schedule\":{\"kind\":\"union\",\"parts\":[{\"instant_ms\":1893974405000,\"kind\":\"at\"},{\"instant_ms\":1893974495000,\"kind\":\"at\"}]},\"grace\":60000}","seen":["0e22c2ec603946fc"],"adopted":1893974400000,"choices":{}}',1893974400001,1893974405000,1893974495000,'{"type":"position","schedule":"56b92bb378fed6a1","since":1893974400000,"due":1893974400000}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','backup','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"stored\":\"024ea7dd5e875432\",\"command\":\"true\"}","seen":["96a1a58b47510bdc"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,1893974400000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('shop','remind','{"definition":"{\"schedule\":{\"interval_ms\":30000,\"kind\":\"every\",\"mode\":\"grid\"},\"missed\":\"all\",\"grace\":60000}","seen":[]}',1893974400006,1893974460000,1893974490000,'','customer 7','{"customer":"Ann"}','remind');
INSERT INTO "onbeat_jobs" VALUES('bank','early','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000,\"jitter\":2000}","seen":["1f5b432b72c080d6"],"adopted":1893974400000,"choices":{},"downstream":["reconcile"]}',1893974400000,1893974460000,1893974520933,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','fetch','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[]}","seen":["66d441d2691eae5b"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','late','{"definition":"{\"schedule\":{\"interval_ms\":60000,\"kind\":\"every\",\"mode\":\"grid\"},\"retries\":1,\"backoff\":40000,\"grace\":60000}","seen":["08b6a0c67e76dd6f"],"adopted":1893974400000,"choices":{},"downstream":["reconcile"]}',1893974400000,1893974460000,1893974520000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','onboard','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[],\"keep_logs\":true}","seen":["c71580c92d0db973"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','orders','{"definition":"{\"schedule\":{\"dialect\":\"celery\",\"expression\":\"0 0 1-7 * mon\",\"kind\":\"cron\",\"timezone\":\"UTC\"},\"grace\":60000}","seen":["506eceaae708faa7"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,1896393600000,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','plain','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"label\",true]]}","seen":["9b4885d88fc37e69"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','post','{"definition":"{\"schedule\":{},\"failover\":true,\"retries\":1,\"backoff\":90000,\"parameters\":[[\"account\",true],[\"cents\",true]],\"partition\":\"{account}\",\"ordered\":true}","seen":["fcfb63212398bfdb"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','reconcile','{"definition":"{\"schedule\":{\"kind\":\"none\"},\"grace\":60000,\"after\":[\"early\",\"late\"]}","seen":["868ec3c72b45ca35"],"adopted":1893974400000,"choices":{}}',1893974400002,1893974400000,NULL,'{"type":"join","due":1893974460000,"succeeded":["early"]}
','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','square','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"number\",true]]}","seen":["6f1b670b1473dde3"],"adopted":1893974400000,"choices":{"limits_override":{"limits":{"concurrency":3},"stamp":{"by":"operator","at":1893974400000}}}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','sync','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"account\",true]],\"rate\":[2,100000],\"partition\":\"{account}\"}","seen":["fd58f51a0e6149fc"],"adopted":1893974400000,"choices":{"paused_partitions":{"closed":{"by":"operator","at":1893974400000}}}}',1893974400001,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','tell','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[[\"run_id\",true]]}","seen":["a3c9b1b7901aaf60"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','total','{"definition":"{\"schedule\":{},\"failover\":true,\"parameters\":[]}","seen":["66d441d2691eae5b"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','wire','{"definition":"{\"schedule\":{},\"parameters\":[],\"on_failure\":\"tell\",\"keep_logs\":true}","seen":["10e89e0170ca0742"],"adopted":1893974400000,"choices":{}}',1893974400000,1893974400000,NULL,'','',NULL,'');
INSERT INTO "onbeat_jobs" VALUES('bank','plain','{"definition":"{\"schedule\":{\"interval_ms\":50000,\"kind\":\"every\",\"mode\":\"grid\"},\"grace\":60000}","seen":[]}',1893974400001,1893974400000,NULL,'{"type":"paused"}
','paused','{"label":"paused"}','plain');
INSERT INTO "onbeat_jobs" VALUES('bank','plain','{"definition":"{\"schedule\":{\"dialect\":\"aws\",\"expression\":\"cron(2 0 * * ? *)\",\"kind\":\"cron\",\"timezone\":\"UTC\"},\"grace\":60000}","seen":[]}',1893974400000,1893974400000,1893974520000,'','aws','{"label":"aws"}','plain');
CREATE TABLE onbeat_limits (
    namespace text NOT NULL,
    topic text NOT NULL,
    "key" text NOT NULL,
    until integer NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
) WITHOUT ROWID;
INSERT INTO "onbeat_limits" VALUES('bank','held','fetch',1893974500200,'');
INSERT INTO "onbeat_limits" VALUES('bank','starts','sync',1893974500200,'1893974400200:2');
INSERT INTO "onbeat_limits" VALUES('bank','unique/plain','welcome',1894060800000,'1a2d04fca5d6f4a49ca06cc5672f2');
CREATE TABLE onbeat_manifests (
    namespace text NOT NULL,
    id text NOT NULL,
    PRIMARY KEY (namespace, id)
) WITHOUT ROWID;
INSERT INTO "onbeat_manifests" VALUES('bank','296069743103f7ea');
INSERT INTO "onbeat_manifests" VALUES('shop','46245469018f76dd');
INSERT INTO "onbeat_manifests" VALUES('shop','stored-287536ac3d521b22');
CREATE TABLE onbeat_namespaces (
    name text NOT NULL PRIMARY KEY,
    revision integer NOT NULL,
    controls text NOT NULL
) WITHOUT ROWID;
INSERT INTO "onbeat_namespaces" VALUES('bank',3,'{"held":[],"limits":{"square":{"concurrency":3}},"paused_partitions":{"sync":["closed"]}}');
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
INSERT INTO "onbeat_nodes" VALUES('bank','killed/6e3ad8d43d','296069743103f7ea',30000,' {"host":"host","pid":32024,"workers":16,"async_workers":256}',0,'alive',1893974400000,1893974460000);
INSERT INTO "onbeat_nodes" VALUES('shop','killed/f63fdeadc5','46245469018f76dd',30000,' {"host":"host","pid":32024,"labels":{"zone":"a"},"capacity":2,"workers":16,"async_workers":256}',0,'alive',1893974400000,1893974460000);
INSERT INTO "onbeat_nodes" VALUES('shop','left/ad99bb45fd','46245469018f76dd',30000,' {"host":"host","pid":32024,"labels":{"zone":"a"},"capacity":2.0,"workers":16,"async_workers":256,"leaving":true}',0,'left',1893974400000,1893974400000);
CREATE TABLE onbeat_notes (
    namespace text NOT NULL,
    topic text NOT NULL,
    "key" text NOT NULL,
    "text" text NOT NULL,
    PRIMARY KEY (namespace, topic, "key")
);
INSERT INTO "onbeat_notes" VALUES('shop','tallies','guard','{"writers":{"bfca81ad4f2b5653":1,"bae5e43f2087c844":10}}');
INSERT INTO "onbeat_notes" VALUES('shop','activity','00080718','{"minutes":{"0":[22,1,2,0,25,400,200],"1":[9,0,0,0,9,0,0]},"slowest":{"paced":0,"charge":0,"twice":0,"double":0,"tick":0,"quartz":0,"sharded":0,"remind":0,"downstream":0,"overridden":0,"everywhere":0,"mornings":0},"failing":{"charge":1}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/46','{"jobs":{"paced":{"outcomes":{"succeeded":3},"duration":[[3,0,0,0,0,0,0,0,0,0],0],"lateness":[[3,0,0,0,0,0,0,0,0,0],0],"last_success":1893974450000,"touched":1893974451000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/2006adfcbba','{"at":1893974400000,"by":"operator","action":"pause","target":"paused","detail":null}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/199753f8520','{"at":1893974400000,"by":"operator","action":"pause group","target":"grouped","detail":null}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/1987db675e1','{"at":1893974400000,"by":"operator","action":"override","target":"overridden","detail":"every 45s (UTC); require zone=a"}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/197d5ba2b17','{"at":1893974400000,"by":"operator","action":"drain","target":"left","detail":null}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe47065423ff/1962702e7a6','{"at":1893974400000,"by":"operator","action":"import","target":"backup","detail":"added"}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/52','{"jobs":{"charge":{"outcomes":{"retried":2,"succeeded":1,"failed":1},"duration":[[4,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,2,0,0,0,0,0,0,0],400],"last_success":1893974400200,"incidents":{"failed":[1,1893974440200,"1a2d04fc8e14f2892b43ab2537ead","ValueError: the card is stolen"]},"touched":1893974451000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/43','{"jobs":{"twice":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974405000,"touched":1893974406200}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/47','{"jobs":{"double":{"outcomes":{"succeeded":8},"duration":[[8,0,0,0,0,0,0,0,0,0],0],"lateness":[[8,0,0,0,0,0,0,0,0,0],0],"last_success":1893974407000,"touched":1893974411200}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','state/tick','shard/0','{"count":3}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/12','{"jobs":{"tick":{"outcomes":{"succeeded":3},"duration":[[3,0,0,0,0,0,0,0,0,0],0],"lateness":[[3,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','placement','map','{"inputs":"5f57fb86c40caccc","tags":["bae5e43f2087c844"],"owners":{"sharded":[0,0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','state/sharded','shard/0','{"count":2}');
INSERT INTO "onbeat_notes" VALUES('shop','state/sharded','shard/1','{"count":2}');
INSERT INTO "onbeat_notes" VALUES('shop','state/remind','key/customer 7','{"count":2}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/07','{"jobs":{"downstream":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/10','{"jobs":{"sharded":{"outcomes":{"succeeded":6},"duration":[[6,0,0,0,0,0,0,0,0,0],0],"lateness":[[6,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/13','{"jobs":{"remind":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/48','{"jobs":{"quartz":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[2,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/42','{"jobs":{"overridden":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974445000,"touched":1893974446000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/18','{"jobs":{"everywhere":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','jobs/44','{"jobs":{"mornings":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460000,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('shop','tallies','locks','{"locks":{"till":{"acquired":1,"held":[[1,0,0,0,0,0,0,0,0,0],0],"last_acquired":1893974460000,"taker":"killed","streak":1,"touched":1893974461000}}}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe4706532617/200c230e501','{"at":1893974465000,"by":"operator","action":"run now","target":"resumable","detail":"1b8f9acd9e80b97b35271164b2b8e"}');
INSERT INTO "onbeat_notes" VALUES('shop','changes','fe4706532617/199e4571c5c','{"at":1893974465000,"by":"operator","action":"backfill","target":"nightly","detail":"2 from 2030-01-05T00:00:00+00:00"}');
INSERT INTO "onbeat_notes" VALUES('bank','changes','fe47065423ff/200413ad157','{"at":1893974400000,"by":"operator","action":"override","target":"square","detail":"concurrency 3"}');
INSERT INTO "onbeat_notes" VALUES('bank','changes','fe47065423ff/199d1812ae6','{"at":1893974400000,"by":"operator","action":"pause partition","target":"sync","detail":"closed"}');
INSERT INTO "onbeat_notes" VALUES('bank','batches/keys','squares','1b8f9abdc00300e4c1839');
INSERT INTO "onbeat_notes" VALUES('bank','batches','e47065423ffcff1b3e7c6','{"id":"1b8f9abdc00300e4c1839","state":"running","changed":1893974400000,"key":"squares","total":4,"checksum":"2bbd81cd7e953675","tasks":["square"],"then":"total"}');
INSERT INTO "onbeat_notes" VALUES('bank','values','1b8f9abdc00300e4c1839/then','{"run":{"id":"1a2d04fca5b388f18a9fccdeca1bc","job":"total","due":0,"lane":"task/0/0/light/=total","ready_at":0,"failover":true,"payload":"{}","terms":"{\"batch\":\"1b8f9abdc00300e4c1839\"}"},"when":{"millis":0,"is_delay":true}}');
INSERT INTO "onbeat_notes" VALUES('bank','batches/open','1b8f9abdc00300e4c1839','');
INSERT INTO "onbeat_notes" VALUES('bank','values','1a2d04fca5a3d4e795185d8054a64/account','{"name":"account","attempt":1,"number":1,"started":1893974400200,"finished":1893974400200,"call":null,"result":null}');
INSERT INTO "onbeat_notes" VALUES('bank','results','1b8f9abdc00300e4c1839/+0000','..');
INSERT INTO "onbeat_notes" VALUES('bank','results','1b8f9abdc00300e4c1839/00000','0	square	0
1	square	1
');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','guard','{"writers":{"f95437049f8d79eb":3}}');
INSERT INTO "onbeat_notes" VALUES('bank','activity','00080718','{"minutes":{"0":[5,0,2,0,7,1200,200],"1":[1,0,1,0,2,0,0]},"slowest":{"fetch":0,"plain":0,"square":0,"post":0,"sync":0,"late":0,"early":0}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/03','{"jobs":{"fetch":{"outcomes":{"retried":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,1,0,0,0,0,0,0,0],200],"touched":1893974401200}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/13','{"jobs":{"post":{"outcomes":{"retried":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,1,0,0,0,0,0,0,0],200],"touched":1893974401200}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/15','{"jobs":{"plain":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,1,0,0,0,0,0,0,0],200],"last_success":1893974400200,"touched":1893974401200}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/41','{"jobs":{"square":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,1,0,0,0,0,0,0,0],200],"last_success":1893974440000,"touched":1893974441000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/58','{"jobs":{"sync":{"outcomes":{"succeeded":2},"duration":[[2,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,2,0,0,0,0,0,0,0],400],"last_success":1893974400200,"touched":1893974401200}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/11','{"jobs":{"early":{"outcomes":{"succeeded":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"last_success":1893974460933,"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
INSERT INTO "onbeat_notes" VALUES('bank','tallies','jobs/21','{"jobs":{"late":{"outcomes":{"retried":1},"duration":[[1,0,0,0,0,0,0,0,0,0],0],"lateness":[[1,0,0,0,0,0,0,0,0,0],0],"touched":1893974461000}},"expired":{"duration":[[0,0,0,0,0,0,0,0,0,0],0],"lateness":[[0,0,0,0,0,0,0,0,0,0],0]}}');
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
INSERT INTO "onbeat_runs" VALUES('shop','1a2d04fc8e45801a3d0aa21cc506b','charge',1893974480000,'task/5/0/light/=charge',1893974480000,'pending',0,1,'3',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"order":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1a2d04fc8e9289fb726646197883d','export',1893974400000,'task/0/0/light/=export',1893974400000,'running',0,1,'all',1,1,0,2,'killed/f63fdeadc5',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1a2d04fc8e81e023d52ed75cc6a90','charge',1893974450000,'task/0/0/light/=charge',1893974490000,'pending',0,1,NULL,1,1,0,15,NULL,NULL,NULL,'ValueError: the card is expired','Traceback (most recent call last):
  File "shop.py", line 62, in charge
    raise ValueError(f"the card is {card}")
ValueError: the card is expired
',1,1,'{"order":4,"card":"expired"}',NULL,0,'{"attempts":[[1,"killed",1893974450000,1893974450000,"ValueError: the card is expired"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1b8f9acc6605109e65beee4780082','fragile',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,0,1,0,16,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1b8f9acc6606e9ed6b9f8b54dd7a3','resumable',1893974460000,'window/0/0/light/threads',1893974460000,'running',0,1,NULL,1,1,0,16,'killed/f63fdeadc5',1893974460000,NULL,NULL,NULL,1,0,NULL,NULL,0,NULL,'3/10',NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('shop','1a2d04fc9d50f291435bae5a2b13a','export',1893974464000,'task/0/0/light/=export',1893974464000,'pending',0,1,'all',1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca5455c377a20a9baf2b9c','sync',1893974400000,'~syncatask:partitioned/0/0/light/=sync',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"account":"a"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca55605a28058d1ed95ca2','sync',1893974400000,'~syncclosedtask:partitioned/0/0/light/=sync',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"account":"closed"}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca576e5ba4b0ea34e1b560','post',1893974400000,'~posta1893974400000001task:ordered/0/0/light/=post',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"account":"a","cents":2}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca585bc65e53a777441ad9','post',1893974400000,'~posta1893974400000002task:ordered/0/0/light/=post',1893974400000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"account":"a","cents":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca590b3430ff8792261c9d','wire',1893974400000,'task/0/0/light/=wire',1893974400000,'running',0,1,NULL,0,1,0,1,'killed/6e3ad8d43d',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,'{"carried":[["tenant","\"acme\"",false]]}',NULL,'2027-01-01T08:13:39.830Z WARNING bank: sending
',NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca5a3d4e795185d8054a64','onboard',1893974400000,'task/0/0/light/=onboard',1893974400000,'running',0,1,NULL,1,1,0,1,'killed/6e3ad8d43d',1893974400200,NULL,NULL,NULL,1,0,'{}',NULL,0,'{"user_meta":"{\"user\":\"ada\"}","carried":[["tenant","\"acme\"",false]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1b8f9abdc00300e4c1839-0000002','square',1893974480000,'task/0/0/light/=square',1893974480000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"number":2}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1b8f9abdc00300e4c1839-0000003','square',1893974520000,'task/0/0/light/=square',1893974520000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,NULL,NULL,NULL,1,0,'{"number":3}',NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca6168048b56001a08e891','plain',1893974470000,'task/0/0/light/=plain',1893974470000,'pending',0,1,NULL,1,0,0,0,NULL,NULL,1893974475000,NULL,NULL,1,0,'{"label":"expired"}',NULL,0,'{"expires":5000}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca590b342df2f7f45bd921','fetch',1893974400000,'task/0/0/light/=fetch',1893974500200,'pending',0,1,NULL,1,1,0,1,NULL,NULL,NULL,'RetryLater',NULL,1,0,'{}',NULL,0,'{"attempts":[[1,"killed",1893974400200,1893974400200,"RetryLater"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fca5643fd6eea9cb5dbc937','post',1893974400000,'~posta+1893974400000000task:ordered/0/0/light/=post',1893974490200,'pending',0,1,NULL,1,1,0,2,NULL,NULL,NULL,'ConnectionError: the books are away','Traceback (most recent call last):
  File "bank.py", line 38, in post
    raise ConnectionError("the books are away")
ConnectionError: the books are away
',1,1,'{"account":"a","cents":1}',NULL,0,'{"attempts":[[1,"killed",1893974400200,1893974400200,"ConnectionError: the books are away"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1b8f9acc660e09fde9144b1304f90','late',1893974460000,'window/0/0/light/threads',1893974500000,'pending',0,1,NULL,0,1,0,4,NULL,NULL,NULL,'ZeroDivisionError: division by zero','Traceback (most recent call last):
  File "bank.py", line 78, in <lambda>
    app.every("1m", name="late", retries=1, backoff="40s")(lambda: 1 / (not stuck))
                                                                   ~~^~~~~~~~~~~~~
ZeroDivisionError: division by zero
',1,1,NULL,NULL,0,'{"downstream":["reconcile"],"attempts":[[1,"killed",1893974460000,1893974460000,"ZeroDivisionError: division by zero"]]}',NULL,NULL,NULL);
INSERT INTO "onbeat_runs" VALUES('bank','1a2d04fcb0f57abfcd4755c092173','plain',1893974490000,'task/0/0/light/=plain',1893974490000,'pending',0,1,'doc',1,0,0,0,NULL,1893974460000,NULL,NULL,NULL,1,0,'{"label":"first edit"}',NULL,0,'{"call":"1a2d04fcb0f57abfcd4755c092173"}',NULL,NULL,NULL);
CREATE TABLE onbeat_turns (
    id integer PRIMARY KEY,
    namespace text NOT NULL,
    lane text NOT NULL,
    "key" text NOT NULL,
    ready_at integer NOT NULL
);
INSERT INTO "onbeat_turns" VALUES(4,'bank','task:partitioned/0/0/light/=sync','closed',1893974400000);
INSERT INTO "onbeat_turns" VALUES(6,'bank','task:partitioned/0/0/light/=sync','a',1893974400200);
INSERT INTO "onbeat_turns" VALUES(7,'bank','task:ordered/0/0/light/=post','a',1893974490200);
CREATE TABLE onbeat_wake_ups (
    namespace text NOT NULL,
    serial integer NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (namespace, serial)
) WITHOUT ROWID;
INSERT INTO "onbeat_wake_ups" VALUES('bank',1,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('bank',2,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',3,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('bank',4,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',5,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('bank',6,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',7,'1893974400000 ~syncatask:partitioned/0/0/light/=sync');
INSERT INTO "onbeat_wake_ups" VALUES('bank',8,'1893974400000 ~syncatask:partitioned/0/0/light/=sync');
INSERT INTO "onbeat_wake_ups" VALUES('bank',9,'1893974400000 ~syncatask:partitioned/0/0/light/=sync');
INSERT INTO "onbeat_wake_ups" VALUES('bank',10,'1893974400000 ~syncclosedtask:partitioned/0/0/light/=sync');
INSERT INTO "onbeat_wake_ups" VALUES('bank',11,'1893974400000 ~posta1893974400000000task:ordered/0/0/light/=post');
INSERT INTO "onbeat_wake_ups" VALUES('bank',12,'1893974400000 ~posta1893974400000001task:ordered/0/0/light/=post');
INSERT INTO "onbeat_wake_ups" VALUES('bank',13,'1893974400000 ~posta1893974400000002task:ordered/0/0/light/=post');
INSERT INTO "onbeat_wake_ups" VALUES('bank',14,'1893974400000 task/0/0/light/=fetch');
INSERT INTO "onbeat_wake_ups" VALUES('bank',15,'1893974400000 task/0/0/light/=wire');
INSERT INTO "onbeat_wake_ups" VALUES('bank',16,'1893974400000 task/0/0/light/=onboard');
INSERT INTO "onbeat_wake_ups" VALUES('bank',17,'1893974400000 task/0/0/light/=square');
INSERT INTO "onbeat_wake_ups" VALUES('bank',18,'1893974400000 task/0/0/light/=plain');
INSERT INTO "onbeat_wake_ups" VALUES('bank',19,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',20,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',21,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',22,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',23,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',24,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',25,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('bank',26,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',1,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('shop',2,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',3,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',4,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',5,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('shop',6,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',7,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('shop',8,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',9,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('shop',10,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',11,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('shop',12,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',13,'revision');
INSERT INTO "onbeat_wake_ups" VALUES('shop',14,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',15,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',16,'1893974400000 task/0/0/light/=charge');
INSERT INTO "onbeat_wake_ups" VALUES('shop',17,'1893974400000 task/0/0/light/=charge');
INSERT INTO "onbeat_wake_ups" VALUES('shop',18,'1893974400000 task/0/0/light/=export');
INSERT INTO "onbeat_wake_ups" VALUES('shop',19,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',20,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',21,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',22,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',23,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',24,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',25,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',26,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',27,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',28,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',29,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',30,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',31,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',32,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',33,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',34,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',35,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',36,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',37,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',38,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',39,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',40,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',41,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',42,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',43,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',44,'runs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',45,'1893974464000 task/0/0/light/=export');
INSERT INTO "onbeat_wake_ups" VALUES('shop',46,'jobs');
INSERT INTO "onbeat_wake_ups" VALUES('shop',47,'jobs');
CREATE TABLE "shedlock" ("name" VARCHAR(64) NOT NULL, "lock_until" TIMESTAMP NOT NULL, "locked_at" TIMESTAMP NOT NULL, "locked_by" VARCHAR(255) NOT NULL, PRIMARY KEY ("name"));
INSERT INTO "shedlock" VALUES('year end','2036-12-29 08:13:39.684','2027-01-01 08:13:39.682','onbeat:host:32024:4fedabb48ee1587c');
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
CREATE TRIGGER onbeat_waits_for_old_nodes BEFORE UPDATE ON onbeat_format
    WHEN OLD.version < 2 AND EXISTS (SELECT 1 FROM onbeat_nodes WHERE state = 'alive')
    BEGIN
        SELECT RAISE(ABORT, 'a node of an older onbeat is alive; stop every old node first');
    END;
CREATE TRIGGER onbeat_refuses_old_nodes BEFORE INSERT ON onbeat_nodes
    WHEN NEW.state = 'alive' AND substr(NEW.details, 1, 1) <> ' '
        AND (SELECT version FROM onbeat_format) >= 2
    BEGIN
        SELECT RAISE(ABORT, 'the store is in format 2, which this node cannot use; upgrade onbeat');
    END;
CREATE INDEX onbeat_blocks_by_job
    ON onbeat_history_blocks (namespace, job, last_due, last_id) WHERE size > 0;
CREATE INDEX onbeat_blocks_by_due
    ON onbeat_history_blocks (namespace, last_due, last_id) WHERE bytes >= 0;
CREATE INDEX onbeat_blocks_by_age
    ON onbeat_history_blocks (namespace, first_finished, last_id) WHERE last_finished >= 0;
CREATE INDEX onbeat_turns_in_line ON onbeat_turns (namespace, lane, ready_at, id)
    WHERE lane <> '';
CREATE INDEX onbeat_turns_by_partition ON onbeat_turns ("key", lane, namespace);
CREATE INDEX onbeat_limits_by_end ON onbeat_limits (namespace, until)
    WHERE until >= 0;
CREATE INDEX onbeat_runs_expiring ON onbeat_runs (namespace, finished)
    WHERE finished IS NOT NULL AND node IS NULL;
CREATE INDEX onbeat_runs_partitioned ON onbeat_runs (namespace, job, ready_at)
    WHERE lane >= '~' AND node IS NULL;
COMMIT;
