local live, flow, flow_index = unpack(KEYS)
--#include flow

local first = first_in_flow('[x\t', '(x\n')
local ids = redis.call('ZRANGEBYLEX', flow_index, '[x\t', '(x\t' .. padded(now), 'LIMIT', 0, request)
for i, member in ipairs(ids) do ids[i] = string.match(member, '[^\t]*$') end
return {now, batch('HMGET', live, ids), first and tonumber(string.match(first, '%d+')) or false}
