-- The server's time, and the TTL and value of each lock at that time.
local time, locks = redis.call('TIME'), {}
for index, lock in ipairs(KEYS) do
  local is_text = redis.call('TYPE', lock).ok == 'string'
  locks[index] = {redis.call('PTTL', lock), is_text and redis.call('GETRANGE', lock, 0, 511) or ''}
end
return {time[1] * 1000 + math.floor(time[2] / 1000), locks}
