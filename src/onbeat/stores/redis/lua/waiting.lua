local queue, flow_index, live = unpack(KEYS)
local low, high, limit, is_partitioned = unpack(request)

local index = is_partitioned and flow_index or queue
local ids = redis.call('ZRANGEBYLEX', index, low, high, 'LIMIT', 0, limit)
local fields = is_partitioned and '[^\t]*$' or '^[^\t]*\t%d+\t([^\t]*)'
for i, member in ipairs(ids) do ids[i] = string.match(member, fields) end
return batch('HMGET', live, ids)
