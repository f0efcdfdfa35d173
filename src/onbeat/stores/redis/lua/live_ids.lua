local flow_index = unpack(KEYS)
local first, last, limit = unpack(request)

local ids = redis.call('ZREVRANGEBYLEX', flow_index, '(b\t' .. last, '[b\t' .. first, 'LIMIT', 0, limit)
for i, member in ipairs(ids) do ids[i] = string.sub(member, 3) end
return ids
