-- Moves the deadline of a lock that still has the caller's value. Zero frees it.
local lock, value, millis = KEYS[1], ARGV[1], ARGV[2]

if redis.call('TYPE', lock).ok ~= 'string' or redis.call('GET', lock) ~= value then return 0 end
if millis == '0' then return redis.call('DEL', lock) end
return redis.call('PEXPIRE', lock, millis)
