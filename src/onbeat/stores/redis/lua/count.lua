local queue, claims, live_index, history_index = unpack(KEYS)
local state, job = request[1], request[2]

local function count_of(index, fields)
  return redis.call('ZLEXCOUNT', index, '[' .. fields .. '\t', '(' .. fields .. '\n')
end

if state ~= 'pending' and state ~= 'running' then
  return count_of(history_index, (job and '=' .. job or '*') .. '\t' .. state)
end
if not job then
  return state == 'pending' and redis.call('ZCARD', queue) or redis.call('HLEN', claims)
end

local running = 0
for _, claim in ipairs(redis.call('HVALS', claims)) do
  if string.match(claim, '\t([^\t\30]*)') == job then running = running + 1 end
end
return state == 'running' and running or count_of(live_index, '=' .. job) - running
