local nodes = unpack(KEYS)

local node, seen = live_node(nodes, request[1]), request[3]
if not node or (seen and node.seen ~= seen) then return 0 end
node.state = request[2]
allow_when_full(nodes)
redis.call('HSET', nodes, node.id, cjson.encode(node))
return 1
