-- Collects changes to runs, so that each key takes one command for the whole batch.

-- The fields of a run's row. PLACE is its member of the queue, or when it finished.
local ID, STATE, SCOPE, POSITION, SHARD, PLACE, RECORD, TOKEN = 1, 2, 3, 4, 5, 6, 7, 8

local new_live, new_queue, new_history, new_index, new_ages = {}, {}, {}, {}, {}

local function add_pair(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

local function put(run)
  if run[STATE] == 'pending' then
    add_pair(new_live, run[ID], run[RECORD])
    add_pair(new_queue, '0', run[PLACE])
  else
    local rest = run[STATE] .. '\t' .. run[POSITION]
    local by_job = run[SCOPE] .. rest
    add_pair(new_history, run[ID], run[RECORD])
    add_pair(new_index, '0', by_job)
    add_pair(new_index, '0', '*\t' .. rest)
    add_pair(new_ages, run[PLACE], by_job)
  end
end

local function counts_of(shards)
  local counts = {}
  for i, count in ipairs(batch('HMGET', live_counts, shards)) do
    counts[shards[i]] = tonumber(count or 0)
  end
  return counts
end

local function write(counts)
  local kept, emptied = {}, {}
  for shard, count in pairs(counts) do
    if count > 0 then
      add_pair(kept, shard, count == 1 and '1' or count)
    else
      emptied[#emptied + 1] = shard
    end
  end
  batch('HSET', live_counts, kept)
  batch('HDEL', live_counts, emptied)
  batch('HSET', live, new_live)
  batch('ZADD', queue, new_queue)
  batch('HSET', history, new_history)
  batch('ZADD', history_index, new_index)
  batch('ZADD', history_ages, new_ages)
  if #new_queue > 0 then signal('runs') end
end
