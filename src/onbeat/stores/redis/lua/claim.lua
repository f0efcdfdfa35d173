local meta, nodes, live, queue, claims = unpack(KEYS)
local manifest = KEYS[6]
local node, wants = request[1], request[2]
local future = string.format('\t%015.0f', now + 1)

local function first_of(low, high)
  local member = redis.call('ZRANGEBYLEX', queue, low, high, 'LIMIT', 0, 1)[1]
  if not member then return nil, false end
  local lane, ready_at = string.match(member, '^([^\t]*)\t(%d+)')
  return lane, tonumber(ready_at)
end

local heads = {}
local lane, first = first_of('-', '+')
while lane do
  local _, upcoming = first_of('[' .. lane .. future, '(' .. lane .. '\n')
  heads[#heads + 1] = {lane, first, upcoming}
  lane, first = first_of('[' .. lane .. '\n', '+')
end

local members, ids = {}, {}
local function take(lane, total)
  local low, size = '[' .. lane .. '\t', total - #ids
  while #ids < total do
    local page = redis.call('ZRANGEBYLEX', queue, low, '(' .. lane .. future, 'LIMIT', 0, size)
    local page_ids, jobs = {}, {}
    for i, member in ipairs(page) do
      page_ids[i], jobs[i] = string.match(member, '^\t([^\t]*)\t(.*)$', #lane + #future + 1)
    end
    for i, declared in ipairs(batch('HMGET', manifest, jobs)) do
      if declared and #ids < total then
        members[#members + 1], ids[#ids + 1] = page[i], page_ids[i]
      end
    end
    if #page < size then return end
    low, size = '(' .. page[#page], math.max(size, 200)
  end
end

for _, want in ipairs(live_node(nodes, node) and wants or {}) do
  local total = #ids + want.limit
  for _, asked in ipairs(want.lanes) do take(asked, total) end
end
if #ids == 0 then return {now, 0, {}, heads} end

local token = redis.call('HINCRBY', meta, 'token', 1)
local claim, new_claims = string.format('%.0f %.0f ', token, now) .. node, {}
for i, id in ipairs(ids) do new_claims[2 * i - 1], new_claims[2 * i] = id, claim end
batch('ZREM', queue, members)
batch('HSET', claims, new_claims)
return {now, token, batch('HMGET', live, ids), heads}
