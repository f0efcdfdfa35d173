local nodes, schedules, plans, cursors, memos, payloads, wake, schedule_wake, schedule_times, live,
  live_index, live_counts, queue, keys, history, history_index, history_ages, flow,
  flow_index = unpack(KEYS)
--#include flow
--#include write_runs
--#include wakes
--#include drop_jobs
-- JOB is an id, so that of a dynamic schedule is also how `keys` names its runs.
local JOB, EXPECTED, CURSOR, WAKE_AT, MOST_LIVE, RUNS = 1, 2, 3, 4, 5, 6
local ONLY_IF_IDLE, BUSY_WAKE_AT, SCHEDULE_STATE, IS_SCHEDULE, LAST, SPARE_KEY = 7, 8, 9, 10, 11, 12
local node, firings, blocked_reason, most_arrivals = request[1], request[2], request[3], request[4]

if node and not live_node(nodes, node) then return {{}, {}} end
allow_when_full(nodes)

local ids, shards, counts = {}, {}, {}
for i, firing in ipairs(firings) do
  ids[i] = firing[JOB]
  for _, run in ipairs(firing[RUNS]) do shards[#shards + 1] = run[SHARD] end
end
for i, count in ipairs(batch('HMGET', live_counts, shards)) do
  counts[shards[i]] = tonumber(count or 0)
end

-- The firing's spare key, as `keys` names its runs.
local function spare_of(firing)
  return firing[SPARE_KEY] and string.match(firing[JOB], '^[^\t]*\t') .. firing[SPARE_KEY]
end

-- Whether the key has a pending run that is not due yet, beside which a window may run.
local function needs_spare_key(firing)
  local id = firing[SPARE_KEY] and pending_id(firing[JOB])
  return id and cjson.decode(redis.call('HGET', live, id)).due > now
end

local function live_with_key(firing)
  local count = needs_spare_key(firing) and -1 or 0
  for _, key in ipairs({firing[JOB], spare_of(firing) or nil}) do
    count = count + redis.call('HEXISTS', keys, key .. '\tpending')
      + redis.call('HEXISTS', keys, key .. '\trunning')
  end
  return count
end

local function give_spare_key(run, firing)
  local spare = spare_of(firing)
  run[RECORD] = string.sub(run[RECORD], 1, -2) .. ',"key":' .. cjson.encode(firing[SPARE_KEY]) .. '}'
  run[PLACE], run[KEY] = string.sub(run[PLACE], 1, -#run[KEY] - 1) .. spare, spare
end

local function is_idle(firing)
  local id = firing[JOB]
  if firing[IS_SCHEDULE] then return live_with_key(firing) == 0 end
  return redis.call('ZLEXCOUNT', live_index, '[=' .. id .. '\t', '(=' .. id .. '\n') == 0
end

local applied, blocked = {}, {}
local new_cursors, new_states, emptied_states, wakes, over = {}, {}, {}, {}, {}

local function create_runs(firing)
  local most_live = firing[MOST_LIVE]
  local of_key = most_live and firing[IS_SCHEDULE] and live_with_key(firing)
  local use_spare = needs_spare_key(firing)
  for _, run in ipairs(firing[RUNS]) do
    local full = most_live and (of_key or counts[run[SHARD]]) >= most_live
    if run[STATE] == 'pending' then
      if full or pending_id(spare_of(firing)) or (not use_spare and pending_id(run[KEY])) then
        blocked[#blocked + 1] = run[ID]
        ended(run, 'skipped', blocked_reason)
      elseif use_spare then
        give_spare_key(run, firing)
      end
    end
    put(run)
  end
end

local function advance(firing)
  local id, state = firing[JOB], firing[SCHEDULE_STATE]
  if firing[LAST] then
    over[#over + 1] = id
    return add_pair(wakes, false, id)
  end
  add_pair(new_cursors, id, firing[CURSOR])
  add_pair(wakes, firing[WAKE_AT], id)
  if state == '' then
    emptied_states[#emptied_states + 1] = id
  elseif state then
    add_pair(new_states, id, state)
  end
end

for i, stored in ipairs(batch('HMGET', cursors, ids)) do
  local firing = firings[i]
  if stored == firing[EXPECTED] then
    if not firing[ONLY_IF_IDLE] or is_idle(firing) then
      applied[#applied + 1] = i - 1
      advance(firing)
      create_runs(firing)
    elseif firing[BUSY_WAKE_AT] then
      add_pair(wakes, firing[BUSY_WAKE_AT], firing[JOB])
    end
  end
end
batch('HSET', cursors, new_cursors)
batch('HSET', memos, new_states)
batch('HDEL', memos, emptied_states)
drop(over)
set_wakes(wakes)
write(false)
signal_arrivals(most_arrivals)
return {applied, blocked}
