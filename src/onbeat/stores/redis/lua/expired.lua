local live, flow, flow_index = unpack(KEYS)
--#include flow

local records, high = {}, '(x\t' .. padded(now)
for _, member in ipairs(redis.call('ZRANGEBYLEX', flow_index, '[x\t', high, 'LIMIT', 0, request)) do
  local id = string.match(member, '[^\t]*$')
  local record = redis.call('HGET', live, id)
  -- A producer of format 1 cancels a run without knowing of its expiry.
  if record then records[#records + 1] = record else clear_expiry(id) end
end
local first = first_in_flow('[x\t', '(x\n')
return {now, records, first and tonumber(string.match(first, '%d+')) or false}
