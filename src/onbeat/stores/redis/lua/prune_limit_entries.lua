local flow, flow_index = unpack(KEYS)
--#include flow

local high = '(e\t' .. padded(now + 1)
local lapsed = redis.call('ZRANGEBYLEX', flow_index, '[e\t', high, 'LIMIT', 0, request)
for _, member in ipairs(lapsed) do delete_entry(string.match(member, '^e\t%d+\t(.*)$')) end
return #lapsed
