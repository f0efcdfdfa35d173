local schedules, plans, cursors, memos, payloads, wake, schedule_wake, schedule_times = unpack(KEYS)
--#include positions
--#include wakes
local ID, DEFINITION, PAYLOAD = 1, 2, 3
local given, restarted_line = unpack(request)

local ids, listed, restarted, wakes = {}, {}, {}, {}
local new_definitions, new_cursors, new_payloads = {}, {}, {}
for i, schedule in ipairs(given) do ids[i] = schedule[ID] end
local old_definitions = batch('HMGET', plans, ids)
for i, stored in ipairs(batch('HMGET', cursors, ids)) do
  local id, cursor = ids[i], cursor_of(stored)
  if old_definitions[i] ~= given[i][DEFINITION] then
    restarted[#restarted + 1], cursor = id, math.max(cursor or now, now)
    add_pair(new_definitions, id, given[i][DEFINITION])
  end
  add_pair(listed, '0', id)
  add_pair(new_cursors, id, next_position(stored, cursor))
  add_pair(new_payloads, id, given[i][PAYLOAD])
  add_pair(wakes, now, id)
end
local new_states = {}
for i, state in ipairs(batch('HMGET', memos, restarted)) do
  if state and state ~= '' then add_pair(new_states, restarted[i], state .. restarted_line) end
end

-- The first write adds, so that a server that is out of memory refuses the whole script.
batch('ZADD', schedules, listed)
batch('HSET', plans, new_definitions)
batch('HSET', cursors, new_cursors)
batch('HSET', payloads, new_payloads)
batch('HSET', memos, new_states)
set_wakes(wakes)
signal('jobs')
