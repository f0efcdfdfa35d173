local meta = unpack(KEYS)

-- The floor comes as text, because Lua's own formatting would round it.
if tonumber(redis.call('HGET', meta, 'token') or 0) < tonumber(request) then
  allow_when_full(meta)
  redis.call('HSET', meta, 'token', request)
end
