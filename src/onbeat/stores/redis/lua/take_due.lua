local nodes, plans, cursors, memos, payloads, wake, schedule_wake, schedule_times = unpack(KEYS)
--#include waking
--#include reading
local manifest = KEYS[9]
local node, limit, held_until = request[1], request[2], string.format('%.0f', now + request[3])
local TAB = 9

if not live_node(nodes, node) then return {now, false, read_jobs({})} end

local due = redis.call('ZCOUNT', wake, '-inf', now)
local ids, has_heads, earliest, offset = {}, false, false, 0
while #ids < limit and (offset < due or not earliest) do
  local size = offset < due and math.min(due - offset, limit) or math.min(offset + 1, 1000)
  local page, names = redis.call('ZRANGE', wake, offset, offset + size - 1), {}
  if #page == 0 then break end
  for i, member in ipairs(page) do
    names[i] = string.byte(member, -1) == TAB and string.sub(member, 1, -2) or member
  end
  for i, declared in ipairs(batch('HMGET', manifest, names)) do
    if declared then
      earliest = earliest or tonumber(redis.call('ZSCORE', wake, page[i]))
      if offset + i <= due and #ids < limit then
        ids[#ids + 1], has_heads = page[i], has_heads or page[i] ~= names[i]
      end
    end
  end
  offset = offset + #page
end

-- Replaces each head with its task's due schedules, and keeps the earliest of all.
local function merged(members)
  local found, times, before = {}, {}, now + 1
  local function keep_earliest()
    table.sort(found, function(a, b) return times[a] < times[b] end)
    for i = #found, limit + 1, -1 do found[i] = nil end
    -- Later tasks are then asked only for what could still be taken.
    if #found == limit then before = times[found[limit]] end
  end
  for i, score in ipairs(batch('ZMSCORE', wake, members)) do
    local member = members[i]
    if tonumber(score) >= before then break end
    if string.byte(member, -1) == TAB then
      local low, high = '[' .. member, string.format('(%s%015.0f', member, before)
      local page = redis.call('ZRANGEBYLEX', schedule_wake, low, high, 'LIMIT', 0, limit)
      for _, each in ipairs(page) do
        local at, id = read_wake_member(member, each)
        found[#found + 1], times[id] = id, at
      end
    else
      found[#found + 1], times[member] = member, tonumber(score)
    end
    if #found >= 2 * limit then keep_earliest() end
  end
  keep_earliest()
  return found
end

if has_heads then ids = merged(ids) end
local holds = {}
for i, id in ipairs(ids) do holds[2 * i - 1], holds[2 * i] = held_until, id end
allow_when_full(nodes)
if has_heads then set_wakes(holds) else batch('ZADD', wake, holds) end
return {now, earliest, read_jobs(ids)}
