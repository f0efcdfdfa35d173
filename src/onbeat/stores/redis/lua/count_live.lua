local flow_index = unpack(KEYS)

return redis.call('ZLEXCOUNT', flow_index, '[b\t' .. request[1], '(b\t' .. request[2])
