local meta, claims, live, live_index, live_counts, queue, keys, history, history_index,
  history_ages, cursors, memos, wake, schedule_wake, schedule_times, notes, note_index = unpack(KEYS)
--#include writing
--#include claiming
--#include positions
--#include waking
--#include posting
--#include noting
local id, reason, effects = request[1], request[2], request[3]

if redis.call('HEXISTS', live, id) == 0 then return 'not_found' end
allow_when_full(claims)

local claim = redis.call('HGET', claims, id)
if claim then
  local fixed, _, annotation = read_claim(claim)
  redis.call('HSET', claims, id, fixed .. '\t' .. cjson.encode(reason) .. '\t' .. annotation)
  redis.call('HINCRBY', meta, 'revision', 1)
  signal('revision')
  return 'started'
end

put(ended(take_pending(id), 'cancelled', reason))
write(false)
post(effects[1])
write_notes(effects[2])
return 'cancelled'
