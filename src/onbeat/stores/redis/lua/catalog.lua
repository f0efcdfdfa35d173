local meta, manifests = unpack(KEYS)

if redis.call('SCARD', manifests) ~= #request then return false end
local entries = {}
for i, id in ipairs(request) do
  if redis.call('SISMEMBER', manifests, id) == 0 then return false end
  entries[i] = redis.call('HGETALL', KEYS[2 + i])
end
return {now, revision(meta), entries, redis.call('HGET', meta, 'controls') or ''}
