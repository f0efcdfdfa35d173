local nodes, manifests = unpack(KEYS)

return {now, redis.call('HVALS', nodes), redis.call('SMEMBERS', manifests)}
