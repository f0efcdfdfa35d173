local meta = unpack(KEYS)

return redis.call('HGET', meta, 'token') or '0'
