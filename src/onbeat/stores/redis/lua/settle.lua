local claims, live, live_index, live_counts, queue, keys,
  history, history_index, history_ages = unpack(KEYS)
--#include writing
local runs, superseded_reason = request[1], request[2]

local ids, refused, released = {}, {}, {}
for i, run in ipairs(runs) do ids[i] = run[ID] end
for i, claim in ipairs(batch('HMGET', claims, ids)) do
  local run = runs[i]
  if claim and string.sub(claim, 1, #run[TOKEN]) == run[TOKEN] then
    released[#released + 1] = run[ID]
    remove(run, 'running')
    if run[STATE] == 'pending' and pending_id(run[KEY]) then
      ended(run, 'cancelled', superseded_reason)
    end
    put(run)
  else
    refused[#refused + 1] = run[ID]
  end
end
batch('HDEL', claims, released)
write(true)
return refused
