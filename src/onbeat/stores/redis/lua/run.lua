local live, claims, history = unpack(KEYS)

local record = redis.call('HGET', live, request) or redis.call('HGET', history, request)
return record and {{record}, {redis.call('HGET', claims, request)}} or {{}, {}}
