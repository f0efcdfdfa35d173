-- Returns the format and the oldest reader as they were found, and the nodes that prevent an upgrade.
local meta, nodes = unpack(KEYS)
local format, oldest_reader = request[1], request[2]

if redis.call('HEXISTS', meta, 'format') == 0 then
  -- Tokens start from the clock, so that they still grow after the server has lost its data.
  local token = string.format('%.0f', now * 1000)
  redis.call('HSET', meta, 'format', format, 'oldest_reader', oldest_reader, 'token', token)
end
local found = redis.call('HMGET', meta, 'format', 'oldest_reader')
local version, leased, lapsed = tonumber(found[1]), {}, {}

if version < oldest_reader then
  for _, record in ipairs(redis.call('HVALS', nodes)) do
    local node = cjson.decode(record)
    if node.state == 'alive' and node.seen + node.timeout > now then
      leased[#leased + 1] = node.id
    elseif node.state == 'alive' then
      node.state = 'dead'
      add_pair(lapsed, node.id, cjson.encode(node))
    end
  end
end
if version < format and #leased == 0 then
  allow_when_full(nodes)
  batch('HSET', nodes, lapsed)
  redis.call('HSET', meta, 'format', format, 'oldest_reader', oldest_reader)
end
return {found[1], found[2], leased}
