local meta, live, live_index, live_counts, queue, keys,
  history, history_index, history_ages, flow, flow_index, notes, note_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include inserts
--#include kv
local guard, changes, inserts, replaced_reason, most_arrivals = unpack(request)

local found = redis.call('HGET', notes, guard[1])
if found ~= (guard[2] or false) then return {found} end
-- A node that ends a batch must go on, or nothing would free the batch's results.
if not (inserts[1] and is_member(inserts[1][RUN][ID])) then allow_when_full(notes) end
add_all(inserts, replaced_reason)
write_entries(changes)
signal_arrivals(most_arrivals)
return {}
