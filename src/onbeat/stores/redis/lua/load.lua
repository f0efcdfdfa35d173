local meta, names, schedules, plans, cursors, memos, payloads, wake, schedule_wake, schedule_times,
  claims, live, live_index, live_counts, queue, keys, history, history_index, history_ages, notes,
  note_index, flow, flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include wakes
--#include kv
-- `encode_records` in scripts.py makes these.
local jobs, runs, entries, limits = unpack(request)

-- The first write adds, so that a server that is out of memory refuses the whole script.
redis.call('HINCRBY', meta, 'enqueued', 0)

local wakes = {}
for _, job in ipairs(jobs) do
  local id, definition, position, wake_at, state, payload = unpack(job)
  if redis.call('HSETNX', plans, id, definition) == 1 then
    redis.call('ZADD', string.find(id, '\t', 1, true) and schedules or names, 0, id)
    redis.call('HSET', cursors, id, position)
    if state ~= '' then redis.call('HSET', memos, id, state) end
    if payload then redis.call('HSET', payloads, id, payload) end
    add_pair(wakes, wake_at, id)
  end
end
set_wakes(wakes)

local function put_running(run, claim)
  add_pair(new_live, run[ID], run[RECORD])
  if is_member(run[ID]) then add_pair(new_members, '0', 'b\t' .. run[ID]) end
  add_members(new_listed, run[SCOPE] .. run[POSITION], '*\t' .. run[POSITION])
  count_changes[run[SHARD]] = (count_changes[run[SHARD]] or 0) + 1
  if run[KEY] then redis.call('HSET', keys, run[KEY] .. '\trunning', run[ID]) end
  redis.call('HSET', claims, run[ID], claim)
end

local left_out = {}
for _, each in ipairs(runs) do
  local run, claim = each[1], each[2]
  local state = claim and 'running' or run[STATE]
  if redis.call('HEXISTS', live, run[ID]) + redis.call('HEXISTS', history, run[ID]) == 0 then
    if run[KEY] and redis.call('HEXISTS', keys, run[KEY] .. '\t' .. state) == 1 then
      left_out[#left_out + 1] = run[ID]
    elseif claim then
      put_running(run, claim)
    else
      -- With its key, a finished run would free that key's entry.
      if state ~= 'pending' then run[KEY] = false end
      put(run)
    end
  end
end
write(false)

local absent = {}
for _, entry in ipairs(entries) do
  if redis.call('HEXISTS', notes, entry[1]) == 0 then absent[#absent + 1] = entry end
end
write_entries(absent)
for _, entry in ipairs(limits) do
  if redis.call('HEXISTS', flow, 'e\t' .. entry[1]) == 0 then put_entry(unpack(entry)) end
end
return left_out
