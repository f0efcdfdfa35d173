local live, live_index, live_counts, queue, keys, history, history_index, history_ages, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include delete_runs

local runs, reservations = request[1], request[2]
local retried, members = {}, {}
for _, run in ipairs(runs) do
  local member, token = finished_run(run[ID])
  local entry = reservations[run[ID]]
  local is_free = not pending_id(run[KEY]) and not (entry and read_entry(entry[1]) > now)
  if member and token == tonumber(run[TOKEN]) and is_free then
    retried[#retried + 1], members[#members + 1] = run[ID], member
    put(run)
    if entry then put_entry(entry[1], entry[2], run[ID]) end
  end
end
forget(members)
write(true)
return retried
