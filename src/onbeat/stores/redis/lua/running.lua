local live, claims = unpack(KEYS)
local wanted_nodes = request[1]

local all, ids, held = redis.call('HGETALL', claims), {}, {}
for i = 1, #all, 2 do
  if not wanted_nodes or wanted_nodes[string.match(all[i + 1], '^%d+ %d+ ([^\t]*)')] then
    ids[#ids + 1], held[#held + 1] = all[i], all[i + 1]
  end
end
return {batch('HMGET', live, ids), held}
