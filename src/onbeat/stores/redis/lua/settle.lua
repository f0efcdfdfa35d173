local claims, live, live_index, live_counts, queue,
  history, history_index, history_ages = unpack(KEYS)
--#include writing

local ids, shards = {}, {}
for i, run in ipairs(request) do ids[i], shards[i] = run[ID], run[SHARD] end
local held, counts = batch('HMGET', claims, ids), counts_of(shards)

local refused, released, finished, unlisted = {}, {}, {}, {}
for i, run in ipairs(request) do
  if held[i] and string.sub(held[i], 1, #run[TOKEN]) == run[TOKEN] then
    released[#released + 1] = run[ID]
    put(run)
    if run[STATE] ~= 'pending' then
      finished[#finished + 1] = run[ID]
      counts[run[SHARD]] = counts[run[SHARD]] - 1
      add_pair(unlisted, run[SCOPE] .. run[POSITION], '*\t' .. run[POSITION])
    end
  else
    refused[#refused + 1] = run[ID]
  end
end
batch('HDEL', claims, released)
batch('HDEL', live, finished)
batch('ZREM', live_index, unlisted)
write(counts)
return refused
