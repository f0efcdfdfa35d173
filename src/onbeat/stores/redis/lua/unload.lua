local meta, names, schedules, plans, cursors, memos, payloads, wake, schedule_wake, schedule_times,
  claims, live, live_index, live_counts, queue, keys, history, history_index, history_ages, notes,
  note_index, flow, flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include wakes
--#include kv
--#include drop_jobs
--#include delete_runs
-- As in load.lua.
local jobs, runs, entries, limits = unpack(request)

allow_when_full(meta)
local ids, wakes = {}, {}
for i, job in ipairs(jobs) do
  ids[i] = job[1]
  add_pair(wakes, false, job[1])
end
drop(ids)
batch('ZREM', names, ids)
set_wakes(wakes)

local members = {}
for _, each in ipairs(runs) do
  local run = each[1]
  if redis.call('HDEL', claims, run[ID]) == 1 then
    remove(run, 'running')
  elseif redis.call('HEXISTS', live, run[ID]) == 1 then
    take_pending(run[ID])
  else
    members[#members + 1] = finished_run(run[ID])
  end
end
write(false)
forget(members)

for i, entry in ipairs(entries) do entries[i] = {entry[1]} end
write_entries(entries)
for _, entry in ipairs(limits) do delete_entry(entry[1]) end
