-- What flow control keeps. A script that includes this has the keys flow, a hash, and flow_index,
-- a sorted set. Their fields and members are joined by tabs, and the first letter is their kind:
--
--   Kind               Field of flow, and its value             Member of flow_index
--   A turn             t, queue, partition: its member          t, queue, time, serial, partition
--   A limit entry      e, bucket, key: its end, and its text    e, end, bucket, key
--   An expiry          x, run id: its time                      x, time, run id
--   A partition's run                                           p, job, ready_at, run id
--   A batch's live member                                       b, run id
local TIME_DIGITS = 15

local function padded(time)
  return string.format('%015.0f', time)
end

-- The job, partition, position and parent of a partition's queue. See `_core/partitions.py`.
local function read_queue(name)
  return string.match(name, '^~([^\30]*)\30([^\30]*)\30([^\30]*)\30(.*)$')
end

local function first_in_flow(low, high)
  return redis.call('ZRANGEBYLEX', flow_index, low, high, 'LIMIT', 0, 1)[1]
end

local function end_turn(parent, partition)
  local field = 't\t' .. parent .. '\t' .. partition
  local member = redis.call('HGET', flow, field)
  if member then
    redis.call('HDEL', flow, field)
    redis.call('ZREM', flow_index, member)
  end
end

-- Gives the partition a turn, unless it has one that is no later.
local function add_turn(parent, partition, at)
  local start = 't\t' .. parent .. '\t'
  local old = redis.call('HGET', flow, start .. partition)
  at = math.max(at, now)
  if old and tonumber(string.sub(old, #start + 1, #start + TIME_DIGITS)) <= at then return end
  if old then redis.call('ZREM', flow_index, old) end
  local serial = padded(redis.call('HINCRBY', flow, 'serial', 1))
  local member = start .. padded(at) .. '\t' .. serial .. '\t' .. partition
  redis.call('HSET', flow, start .. partition, member)
  redis.call('ZADD', flow_index, 0, member)
end

-- An entry's end and its text. `id` is its bucket and its key.
local function read_entry(id)
  local stored = redis.call('HGET', flow, 'e\t' .. id)
  if not stored then return 0, '' end
  return tonumber(string.sub(stored, 1, TIME_DIGITS)), string.sub(stored, TIME_DIGITS + 1)
end

local function delete_entry(id)
  local ends = read_entry(id)
  redis.call('HDEL', flow, 'e\t' .. id)
  redis.call('ZREM', flow_index, 'e\t' .. padded(ends) .. '\t' .. id)
end

local function put_entry(id, ends, text)
  delete_entry(id)
  redis.call('HSET', flow, 'e\t' .. id, padded(ends) .. text)
  redis.call('ZADD', flow_index, 0, 'e\t' .. padded(ends) .. '\t' .. id)
end

-- Each hold is an entry's id and its end.
local function extend_holds(holds)
  for _, hold in ipairs(holds) do
    if read_entry(hold[1]) < hold[2] then put_entry(hold[1], hold[2], '') end
  end
end

local function expiry_of(id)
  return tonumber(redis.call('HGET', flow, 'x\t' .. id) or nil)
end

local function set_expiry(id, at)
  redis.call('HSET', flow, 'x\t' .. id, padded(at))
  redis.call('ZADD', flow_index, 0, 'x\t' .. padded(at) .. '\t' .. id)
end

local function clear_expiry(id)
  local at = expiry_of(id)
  if at then
    redis.call('HDEL', flow, 'x\t' .. id)
    redis.call('ZREM', flow_index, 'x\t' .. padded(at) .. '\t' .. id)
  end
end

-- A pending run's member of flow_index, given its member of the queue. Nil without a partition.
local function partitioned_member(place)
  local job, time_and_id = string.match(place, '^~([^\30]*)[^\t]*(\t%d+\t[^\t]*)')
  return job and 'p\t' .. job .. time_and_id
end
