local schedules, plans, cursors, memos, payloads, wake, schedule_wake, schedule_times = unpack(KEYS)
--#include positions
--#include waking
local ID, PLAN, PAYLOAD = 1, 2, 3

local ids, listed, restarted, wakes = {}, {}, {}, {}
local new_plans, new_cursors, new_payloads = {}, {}, {}
for i, schedule in ipairs(request) do ids[i] = schedule[ID] end
local old_plans = batch('HMGET', plans, ids)
for i, stored in ipairs(batch('HMGET', cursors, ids)) do
  local id, cursor = ids[i], cursor_of(stored)
  if old_plans[i] ~= request[i][PLAN] then
    restarted[#restarted + 1], cursor = id, math.max(cursor or now, now)
    add_pair(new_plans, id, request[i][PLAN])
  end
  add_pair(listed, '0', id)
  add_pair(new_cursors, id, next_position(stored, cursor))
  add_pair(new_payloads, id, request[i][PAYLOAD])
  add_pair(wakes, now, id)
end

-- The first write adds, so that a server that is out of memory refuses the whole script.
batch('ZADD', schedules, listed)
batch('HSET', plans, new_plans)
batch('HSET', cursors, new_cursors)
batch('HSET', payloads, new_payloads)
batch('HDEL', memos, restarted)
set_wakes(wakes)
signal('jobs')
