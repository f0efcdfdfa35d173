local meta, nodes = unpack(KEYS)
--#include old_nodes

local stored = live_node(nodes, request.id)
if not stored and redis.call('HEXISTS', nodes, request.id) == 1 then return {now, 0, revision(meta)} end
request.started, request.seen = stored and stored.started or now, now
request.format = 2
allow_when_full(nodes)
end_old_nodes()
redis.call('HSET', nodes, request.id, cjson.encode(request))
return {now, 1, revision(meta)}
