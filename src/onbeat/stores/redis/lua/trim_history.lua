local history, history_index, history_ages = unpack(KEYS)
--#include forgetting
local groups, keep, limit = request[1], request[2], request[3]

local excess = {}
for _, group in ipairs(groups) do
  local low, high = '[' .. group .. '\t', '(' .. group .. '\n'
  local count = math.min(redis.call('ZLEXCOUNT', history_index, low, high) - keep, limit - #excess)
  if count > 0 then
    for _, member in ipairs(redis.call('ZRANGEBYLEX', history_index, low, high, 'LIMIT', 0, count)) do
      excess[#excess + 1] = member
    end
  end
end
return forget(excess)
