local meta, live, live_index, live_counts, queue, keys,
  history, history_index, history_ages, flow, flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include inserts
local inserts, replaced_reason, wake, most_arrivals = unpack(request)

local ids = add_all(inserts, replaced_reason)
if wake then signal_arrivals(most_arrivals) end
return ids
