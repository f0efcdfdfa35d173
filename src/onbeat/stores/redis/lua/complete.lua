local claims, live, live_index, live_counts, queue, keys, history, history_index, history_ages,
  cursors, memos, wake, schedule_wake, schedule_times, notes, note_index, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include claims
--#include positions
--#include wakes
--#include messages
--#include kv
local runs, superseded_reason, effects, unscheduled_reason, appends = unpack(request)

local function cancel_reason(claim)
  local _, reason = read_claim(claim)
  return reason ~= '' and cjson.decode(reason)
end

-- Why a run may not go back to its queue, if there is a reason.
local function reason_not_to_return(run, claim)
  return cancel_reason(claim) or pending_id(run[KEY]) and superseded_reason
end

-- The replacement may have another key than the one that the run holds.
local function remove_running(run)
  local key = run[KEY]
  if key and redis.call('HGET', keys, key .. '\trunning') ~= run[ID] then
    local stored = cjson.decode(redis.call('HGET', live, run[ID]))
    run[KEY] = stored.job .. '\t' .. stored.key
  end
  remove(run, 'running')
  run[KEY] = key
end

allow_when_full(claims)
local ids, refused, accepted, messages, changes = {}, {}, {}, {}, {}
for i, run in ipairs(runs) do ids[i] = run[ID] end
local stored_claims = batch('HMGET', claims, ids)
-- The appends hold only if every run is accepted. Otherwise the caller asks again, without these.
for i = 1, #appends > 0 and #runs or 0 do
  if not is_held(stored_claims[i], runs[i][TOKEN]) then refused[#refused + 1] = ids[i] end
end
if #refused > 0 then return refused end
for _, each in ipairs(appends) do
  changes[#changes + 1] = {each[1], (redis.call('HGET', notes, each[1]) or '') .. each[2]}
end
for i, claim in ipairs(stored_claims) do
  local run = runs[i]
  if is_held(claim, run[TOKEN]) then
    accepted[#accepted + 1] = run[ID]
    remove_running(run)
    local reason = run[STATE] == 'pending' and reason_not_to_return(run, claim)
    if reason then ended(run, 'cancelled', reason) end
    put(run)
    local its_effects = effects[run[ID]]
    if its_effects then
      for _, each in ipairs(its_effects[1]) do messages[#messages + 1] = each end
      if cancel_reason(claim) ~= unscheduled_reason then
        for _, each in ipairs(its_effects[2]) do changes[#changes + 1] = each end
      end
      for _, each in ipairs(its_effects[3]) do put(each) end
      extend_holds(its_effects[4])
    end
  else
    refused[#refused + 1] = run[ID]
  end
end
batch('HDEL', claims, accepted)
write(true)
append_messages(messages)
write_entries(changes)
return refused
