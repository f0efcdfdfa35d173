local live, live_index, live_counts, queue, keys, history, history_index, history_ages, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs
local key, reason = request[1], request[2]

local waiting = pending_id(key)
if not waiting then
  return redis.call('HEXISTS', keys, key .. '\trunning') == 1 and 'started' or 'not_found'
end
put(ended(take_pending(waiting), 'cancelled', reason))
write(false)
return 'cancelled'
