-- Returns the next cursor, or false at the end, and the page in a form that depends on its kind.
local live, claims, history, history_index, notes, flow, plans, cursors, memos, payloads, wake,
  schedule_times = unpack(KEYS)
--#include read_jobs
local kind, cursor, limit, room = unpack(request)
local ids, values = {}, {}

if kind == 'history' then
  -- In order of time, so that an SQL store can pack the runs into blocks.
  local low = cursor == '' and '[*\t' or '(' .. cursor
  cursor = false
  for _, member in ipairs(redis.call('ZRANGEBYLEX', history_index, low, '(*\n', 'LIMIT', 0, limit)) do
    values[#values + 1] = redis.call('HGET', history, string.match(member, '\t([^\t]*)$'))
    cursor, room = member, room - #values[#values]
    if room <= 0 then break end
  end
  return {cursor, values}
end

-- By the hashes, because a record keeps its place in those when its times change.
local hash = ({live = live, entries = notes, limits = flow, jobs = plans})[kind]
local pattern, rounds = kind == 'limits' and 'e\t*' or '*', 0
cursor = cursor == '' and '0' or cursor
repeat
  local reply = redis.call('HSCAN', hash, cursor, 'MATCH', pattern, 'COUNT', math.min(limit, 8))
  cursor, rounds = reply[1], rounds + 1
  for i = 1, #reply[2], 2 do
    local id, value = reply[2][i], reply[2][i + 1]
    ids[#ids + 1], values[#values + 1], room = id, value, room - #value
    if kind == 'jobs' then
      room = room - redis.call('HSTRLEN', payloads, id) - redis.call('HSTRLEN', memos, id)
    end
  end
until cursor == '0' or #ids >= limit or room <= 0 or rounds >= limit
cursor = cursor ~= '0' and cursor

if kind == 'live' then return {cursor, values, batch('HMGET', claims, ids)} end
if kind ~= 'jobs' then return {cursor, ids, values} end
local wakes = batch('HMGET', schedule_times, ids)
for i, id in ipairs(ids) do
  if not string.find(id, '\t', 1, true) then wakes[i] = redis.call('ZSCORE', wake, id) end
end
return {cursor, read_jobs(ids), wakes}
