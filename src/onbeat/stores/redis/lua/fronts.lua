local queue = unpack(KEYS)
local ranges, count = request[1], request[2]

local fronts = {}
for i, range in ipairs(ranges) do
  fronts[i] = redis.call('ZRANGEBYLEX', queue, '[' .. range[1], '(' .. range[2], 'LIMIT', 0, count)
end
return fronts
