local meta = unpack(KEYS)

return redis.call('HGET', meta, 'controls') or ''
