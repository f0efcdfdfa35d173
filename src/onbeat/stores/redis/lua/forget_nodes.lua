local nodes = unpack(KEYS)

for _, id in ipairs(request) do
  if not live_node(nodes, id) then redis.call('HDEL', nodes, id) end
end
