-- Deletes a lock if the beginning of its value, as lock_read returns it, still has this digest.
local lock, digest = KEYS[1], ARGV[1]

local value = redis.call('TYPE', lock).ok == 'string' and redis.call('GETRANGE', lock, 0, 511) or ''
if redis.sha1hex(value) ~= digest then return 0 end
return redis.call('DEL', lock)
