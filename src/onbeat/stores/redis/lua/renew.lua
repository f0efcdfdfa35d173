local meta, nodes = unpack(KEYS)
--#include old_nodes

local node = live_node(nodes, request[1])
if not node then return {now, 0, revision(meta)} end
node.seen, node.skew = now, request[2]
allow_when_full(nodes)
end_old_nodes()
redis.call('HSET', nodes, node.id, cjson.encode(node))
return {now, 1, revision(meta)}
