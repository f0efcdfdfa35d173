local queue, live = unpack(KEYS)

local ids = redis.call('ZRANGEBYLEX', queue, request[1], request[2], 'LIMIT', 0, request[3])
for i, member in ipairs(ids) do ids[i] = string.match(member, '^[^\t]*\t%d+\t([^\t]*)') end
return batch('HMGET', live, ids)
