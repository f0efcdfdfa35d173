-- Collects changes to runs, so that each key takes one command for the whole batch.
-- A script that includes this has included flow, and has the keys live, live_index, live_counts,
-- queue, keys, history, history_index and history_ages.

-- The fields of a run's row, which `encode_run` in scripts.py makes. PLACE is its member of the
-- queue, or when it finished, or false for a dead letter. KEY is its job and key, or false. EXPIRES
-- is when a pending run expires, or nil.
local ID, STATE, SCOPE, POSITION, SHARD, PLACE, RECORD, TOKEN, KEY = 1, 2, 3, 4, 5, 6, 7, 8, 9
local EXPIRES = 10
local PARTITIONED = string.byte('~')

local new_live, new_listed, new_queue, new_history, new_index, new_ages = {}, {}, {}, {}, {}, {}
local old_live, old_listed, old_queue, count_changes = {}, {}, {}, {}
local new_members, old_members = {}, {}
local has_let_next_go = false

-- See `_core/batches.py`.
local byte = string.byte
local DASH = byte('-')
local function is_member(id)
  return byte(id, 22) == DASH
end

-- Two members for a ZADD to a set that is sorted by name.
local function add_members(list, first, second)
  local at = #list
  list[at + 1], list[at + 2], list[at + 3], list[at + 4] = '0', first, '0', second
end

local function pending_id(key)
  return key and redis.call('HGET', keys, key .. '\tpending')
end

local function put(run)
  if run[STATE] == 'pending' then
    add_pair(new_live, run[ID], run[RECORD])
    add_pair(new_queue, '0', run[PLACE])
    if is_member(run[ID]) then add_pair(new_members, '0', 'b\t' .. run[ID]) end
    add_members(new_listed, run[SCOPE] .. run[POSITION], '*\t' .. run[POSITION])
    count_changes[run[SHARD]] = (count_changes[run[SHARD]] or 0) + 1
    if run[KEY] then redis.call('HSET', keys, run[KEY] .. '\tpending', run[ID]) end
    if run[EXPIRES] then set_expiry(run[ID], run[EXPIRES]) end
    if byte(run[PLACE]) == PARTITIONED then
      local name, ready_at = string.match(run[PLACE], '^([^\t]*)\t(%d+)')
      local _, partition, _, parent = read_queue(name)
      redis.call('ZADD', flow_index, 0, partitioned_member(run[PLACE]))
      add_turn(parent, partition, tonumber(ready_at))
    end
  else
    local unique = run[KEY] and run[STATE] ~= 'succeeded' and 'unique/' .. run[KEY]
    if unique and select(2, read_entry(unique)) == run[ID] then delete_entry(unique) end
    local rest = run[STATE] .. '\t' .. run[POSITION]
    local by_job = run[SCOPE] .. rest
    add_pair(new_history, run[ID], run[RECORD])
    add_members(new_index, by_job, '*\t' .. rest)
    if run[PLACE] then add_pair(new_ages, run[PLACE], by_job) end
  end
end

local function remove(run, state)
  old_live[#old_live + 1] = run[ID]
  if is_member(run[ID]) then old_members[#old_members + 1] = 'b\t' .. run[ID] end
  add_pair(old_listed, run[SCOPE] .. run[POSITION], '*\t' .. run[POSITION])
  count_changes[run[SHARD]] = (count_changes[run[SHARD]] or 0) - 1
  if state == 'pending' then old_queue[#old_queue + 1] = run[PLACE] end
  if run[KEY] then redis.call('HDEL', keys, run[KEY] .. '\t' .. state) end
end

-- Records are edited as text, because cjson would round a token to 14 digits.
local function ended(run, state, reason)
  -- Of two equal keys in a record, the later counts.
  run[RECORD] = string.sub(run[RECORD], 1, -2)
    .. string.format(',"state":"%s","started":null,"finished":%.0f,"reason":', state, now)
    .. cjson.encode(reason) .. '}'
  run[STATE], run[PLACE] = state, now
  return run
end

local function moved(run, at)
  local digits, time = string.format('%.0f', at), padded(at)
  run[RECORD] = string.gsub(run[RECORD], ',"due":%d+', ',"due":' .. digits, 1)
  run[RECORD] = string.gsub(run[RECORD], ',"ready_at":%d+', ',"ready_at":' .. digits, 1)
  run[POSITION] = time .. '\t' .. run[ID]
  run[PLACE] = string.gsub(run[PLACE], '\t%d+', '\t' .. time, 1)
  return run
end

-- Removes a pending run, and returns its row and when it was ready.
local function take_pending(id)
  local record = redis.call('HGET', live, id)
  local stored = cjson.decode(record)
  local key = stored.job .. '\t' .. (stored.key or '')
  local run = {
    id, 'pending', '=' .. stored.job .. '\t', string.format('%015.0f\t', stored.due) .. id,
    stored.job .. '\t' .. (stored.shard or 0),
    stored.lane .. string.format('\t%015.0f\t', stored.ready_at) .. id .. '\t' .. key,
    record, false, (stored.key or '') ~= '' and key, stored.finished,
  }
  remove(run, 'pending')
  if stored.finished then clear_expiry(id) end
  local _, partition, position, parent = read_queue(stored.lane)
  if partition then redis.call('ZREM', flow_index, partitioned_member(run[PLACE])) end
  if position and position ~= '' then
    add_turn(parent, partition, now)
    has_let_next_go = true
  end
  return run, stored.ready_at
end

local function write_counts()
  local shards, kept, emptied = {}, {}, {}
  for shard in pairs(count_changes) do shards[#shards + 1] = shard end
  for i, stored in ipairs(batch('HMGET', live_counts, shards)) do
    local count = (stored or 0) + count_changes[shards[i]]
    if count > 0 then
      add_pair(kept, shards[i], count == 1 and '1' or count)
    else
      emptied[#emptied + 1] = shards[i]
    end
  end
  batch('HSET', live_counts, kept)
  batch('HDEL', live_counts, emptied)
end

local function write(wake)
  batch('HDEL', live, old_live)
  batch('ZREM', live_index, old_listed)
  batch('ZREM', queue, old_queue)
  batch('ZREM', flow_index, old_members)
  batch('ZADD', flow_index, new_members)
  batch('HSET', live, new_live)
  batch('ZADD', live_index, new_listed)
  batch('ZADD', queue, new_queue)
  batch('HSET', history, new_history)
  batch('ZADD', history_index, new_index)
  batch('ZADD', history_ages, new_ages)
  write_counts()
  if has_let_next_go or (wake and #new_queue > 0) then signal('runs') end
end

-- After `write`: name each queue with new runs, and its earliest time, unless they are too many.
local function signal_arrivals(most_arrivals)
  local earliest, queues = {}, {}
  for i = 2, #new_queue, 2 do
    local queue_name, ready_at = string.match(new_queue[i], '^([^\t]*)\t(%d+)')
    local known = earliest[queue_name]
    if not known then queues[#queues + 1] = queue_name end
    if not known or ready_at < known then earliest[queue_name] = ready_at end
  end
  if #queues > most_arrivals then
    signal('runs')
  else
    for _, queue_name in ipairs(queues) do signal(earliest[queue_name] .. ' ' .. queue_name) end
  end
end
