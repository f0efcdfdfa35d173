local keys = unpack(KEYS)

return redis.call('HGET', keys, request .. '\tpending')
