local nodes, plans, cursors, wake = unpack(KEYS)
local manifest = KEYS[5]
local node, limit, held_until = request[1], request[2], tostring(now + request[3])

if not live_node(nodes, node) then return {now, false, {}, {}, {}} end

local due = redis.call('ZCOUNT', wake, '-inf', now)
local names, holds, earliest, offset = {}, {}, false, 0
while #names < limit and (offset < due or not earliest) do
  local size = offset < due and math.min(due - offset, limit) or math.min(offset + 1, 1000)
  local page = redis.call('ZRANGE', wake, offset, offset + size - 1)
  if #page == 0 then break end
  for i, declared in ipairs(batch('HMGET', manifest, page)) do
    if declared then
      earliest = earliest or tonumber(redis.call('ZSCORE', wake, page[i]))
      if offset + i <= due and #names < limit then
        names[#names + 1] = page[i]
        holds[#holds + 1], holds[#holds + 2] = held_until, page[i]
      end
    end
  end
  offset = offset + #page
end
allow_when_full(nodes)
batch('ZADD', wake, holds)
return {now, earliest, names, batch('HMGET', plans, names), batch('HMGET', cursors, names)}
