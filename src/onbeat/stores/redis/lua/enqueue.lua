local meta, live, live_index, live_counts, queue, keys,
  history, history_index, history_ages = unpack(KEYS)
--#include write_runs
local RUN, MILLIS, IS_DELAY, KEEP = 1, 2, 3, 4
local inserts, replaced_reason, wake, most_arrivals = unpack(request)

-- The first write adds, so that a server that is out of memory refuses the whole script.
redis.call('HINCRBY', meta, 'enqueued', #inserts)

local ids = {}
for i, insert in ipairs(inserts) do
  local run = insert[RUN]
  local waiting = pending_id(run[KEY])
  if waiting and insert[KEEP] then
    ids[i] = waiting
  else
    if waiting then put(ended(take_pending(waiting), 'cancelled', replaced_reason)) end
    put(moved(run, insert[MILLIS], insert[IS_DELAY]))
    ids[i] = run[ID]
  end
end
write(false)
if wake then signal_arrivals(most_arrivals) end
return ids
