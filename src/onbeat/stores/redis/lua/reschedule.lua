local live, live_index, live_counts, queue, keys, history, history_index, history_ages, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs

local waiting = pending_id(request[1])
if not waiting then return 0 end
local due = request[3] and now + request[2] or request[2]
local run, ready_at = take_pending(waiting)
if run[EXPIRES] then
  run[EXPIRES] = run[EXPIRES] + due - ready_at
  local expires = string.format(',"finished":%.0f', run[EXPIRES])
  run[RECORD] = string.gsub(run[RECORD], ',"finished":%d+', expires, 1)
end
put(moved(run, due))
write(true)
return 1
