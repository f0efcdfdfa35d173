local meta, nodes = unpack(KEYS)

local stored = live_node(nodes, request.id)
if not stored and redis.call('HEXISTS', nodes, request.id) == 1 then return {now, 0, revision(meta)} end
request.started, request.seen = stored and stored.started or now, now
allow_when_full(nodes)
redis.call('HSET', nodes, request.id, cjson.encode(request))
return {now, 1, revision(meta)}
