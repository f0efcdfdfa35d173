local live, live_index, live_counts, queue, keys, history, history_index, history_ages, flow,
  flow_index, cursors, memos, wake, schedule_wake, schedule_times, notes, note_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include positions
--#include wakes
--#include messages
--#include kv
local runs, effects = request[1], request[2]

allow_when_full(flow)
local expired, messages, changes = {}, {}, {}
for _, run in ipairs(runs) do
  local id = run[ID]
  -- Only a pending run has an expiry.
  local record = (expiry_of(id) or now) < now and redis.call('HGET', live, id)
  if record and (cjson.decode(record).token or 0) == tonumber(run[TOKEN]) then
    expired[#expired + 1] = id
    take_pending(id)
    put(run)
    local its_effects = effects[id]
    if its_effects then
      for _, each in ipairs(its_effects[1]) do messages[#messages + 1] = each end
      for _, each in ipairs(its_effects[2]) do changes[#changes + 1] = each end
      for _, each in ipairs(its_effects[3]) do put(each) end
      extend_holds(its_effects[4])
    end
  end
end
write(true)
append_messages(messages)
write_entries(changes)
return expired
