local meta, claims, live, live_index, live_counts, queue, keys, history, history_index,
  history_ages, cursors, memos, wake, schedule_wake, schedule_times, notes, note_index, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include claims
--#include positions
--#include wakes
--#include messages
--#include kv
local id, reason, effects = request[1], request[2], request[3]

if redis.call('HEXISTS', live, id) == 0 then return 'not_found' end
allow_when_full(claims)

local claim = redis.call('HGET', claims, id)
if claim then
  local fixed, _, progress = read_claim(claim)
  redis.call('HSET', claims, id, fixed .. '\t' .. cjson.encode(reason) .. '\t' .. progress)
  redis.call('HINCRBY', meta, 'revision', 1)
  signal('revision')
  return 'started'
end

put(ended(take_pending(id), 'cancelled', reason))
for _, each in ipairs(effects[3]) do put(each) end
extend_holds(effects[4])
write(true)
append_messages(effects[1])
write_entries(effects[2])
return 'cancelled'
