local nodes, cursors, wake, live, live_index, live_counts, queue, keys,
  history, history_index, history_ages = unpack(KEYS)
--#include writing
local JOB, EXPECTED, CURSOR, WAKE_AT, MOST_LIVE, RUNS, ONLY_IF_IDLE = 1, 2, 3, 4, 5, 6, 7
local firings, blocked_reason = request[2], request[3]

if not live_node(nodes, request[1]) then return {{}, {}} end

local names, shards, counts = {}, {}, {}
for i, firing in ipairs(firings) do
  names[i] = firing[JOB]
  for _, run in ipairs(firing[RUNS]) do shards[#shards + 1] = run[SHARD] end
end
for i, count in ipairs(batch('HMGET', live_counts, shards)) do
  counts[shards[i]] = tonumber(count or 0)
end

local function is_idle(job)
  return redis.call('ZLEXCOUNT', live_index, '[=' .. job .. '\t', '(=' .. job .. '\n') == 0
end

local fired, blocked, new_cursors, wakes, over = {}, {}, {}, {}, {}
for i, stored in ipairs(batch('HMGET', cursors, names)) do
  local firing = firings[i]
  if stored == firing[EXPECTED] and (not firing[ONLY_IF_IDLE] or is_idle(firing[JOB])) then
    local job, most_live = firing[JOB], firing[MOST_LIVE]
    fired[#fired + 1] = job
    add_pair(new_cursors, job, firing[CURSOR])
    if firing[WAKE_AT] then add_pair(wakes, firing[WAKE_AT], job) else over[#over + 1] = job end
    for _, run in ipairs(firing[RUNS]) do
      if run[STATE] == 'pending' and most_live and counts[run[SHARD]] >= most_live then
        blocked[#blocked + 1] = run[ID]
        ended(run, 'skipped', blocked_reason)
      end
      put(run)
    end
  end
end
allow_when_full(nodes)
batch('HSET', cursors, new_cursors)
batch('ZADD', wake, wakes)
batch('ZREM', wake, over)
write(true)
return {fired, blocked}
