local live, live_index, live_counts, queue, keys, history, history_index, history_ages, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include delete_runs

local retried, members = {}, {}
for _, run in ipairs(request) do
  local member, token = finished_run(run[ID])
  if member and token == tonumber(run[TOKEN]) and not pending_id(run[KEY]) then
    retried[#retried + 1], members[#members + 1] = run[ID], member
    put(run)
  end
end
forget(members)
write(true)
return retried
