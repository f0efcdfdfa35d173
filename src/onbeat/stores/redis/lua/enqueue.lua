local meta, live, live_index, live_counts, queue, keys,
  history, history_index, history_ages = unpack(KEYS)
--#include writing
local RUN, MILLIS, IS_DELAY, KEEP = 1, 2, 3, 4
local submissions, replaced_reason = request[1], request[2]

-- The first write adds, so that a server that is out of memory refuses the whole script.
redis.call('HINCRBY', meta, 'enqueued', #submissions)

local ids = {}
for i, submission in ipairs(submissions) do
  local run = submission[RUN]
  local waiting = pending_id(run[KEY])
  if waiting and submission[KEEP] then
    ids[i] = waiting
  else
    if waiting then put(ended(take_pending(waiting), 'cancelled', replaced_reason)) end
    put(moved(run, submission[MILLIS], submission[IS_DELAY]))
    ids[i] = run[ID]
  end
end
write(request[3])
return ids
