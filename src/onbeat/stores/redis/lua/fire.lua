local nodes, cursors, wake, live, live_index, live_counts, queue,
  history, history_index, history_ages = unpack(KEYS)
--#include writing
local JOB, EXPECTED, CURSOR, WAKE_AT, MOST_LIVE, RUNS = 1, 2, 3, 4, 5, 6
local firings, blocked_reason = request[2], request[3]

if not live_node(nodes, request[1]) then return {{}, {}} end

local names, shards = {}, {}
for i, firing in ipairs(firings) do
  names[i] = firing[JOB]
  for _, run in ipairs(firing[RUNS]) do shards[#shards + 1] = run[SHARD] end
end
local stored, counts = batch('HMGET', cursors, names), counts_of(shards)

local function block(run)
  local record = cjson.decode(run[RECORD])
  record.state, record.reason, record.finished = 'skipped', blocked_reason, now
  run[STATE], run[PLACE], run[RECORD] = 'skipped', now, cjson.encode(record)
end

local moved, blocked, new_cursors, wakes, ended, listed = {}, {}, {}, {}, {}, {}
for i, firing in ipairs(firings) do
  if stored[i] == firing[EXPECTED] then
    local job, most_live = firing[JOB], firing[MOST_LIVE]
    moved[#moved + 1] = job
    add_pair(new_cursors, job, firing[CURSOR])
    if firing[WAKE_AT] then add_pair(wakes, firing[WAKE_AT], job) else ended[#ended + 1] = job end
    -- Runs of one firing do not block each other, so all are judged before any is counted.
    for _, run in ipairs(firing[RUNS]) do
      if run[STATE] == 'pending' and most_live and counts[run[SHARD]] >= most_live then
        blocked[#blocked + 1] = run[ID]
        block(run)
      end
    end
    for _, run in ipairs(firing[RUNS]) do
      put(run)
      if run[STATE] == 'pending' then
        counts[run[SHARD]] = counts[run[SHARD]] + 1
        add_pair(listed, '0', run[SCOPE] .. run[POSITION])
        add_pair(listed, '0', '*\t' .. run[POSITION])
      end
    end
  end
end
batch('HSET', cursors, new_cursors)
batch('ZADD', wake, wakes)
batch('ZREM', wake, ended)
batch('ZADD', live_index, listed)
write(counts)
return {moved, blocked}
