local queue, flow_index = unpack(KEYS)
local cap = request
local future = string.format('\t%015.0f', now + 1)

-- The sizes of an index's queues, whose names follow `prefix`, up to `high`.
local function sizes_in(index, prefix, high)
  local sizes, low = {}, '[' .. prefix
  while true do
    local member = redis.call('ZRANGEBYLEX', index, low, high, 'LIMIT', 0, 1)[1]
    if not member then return sizes end
    local name, first = string.match(member, '^([^\t]*)\t(%d+)', #prefix + 1)
    local start = prefix .. name
    local ready = redis.call('ZLEXCOUNT', index, '[' .. member, '(' .. start .. future)
    local pending = redis.call('ZLEXCOUNT', index, '[' .. member, '(' .. start .. '\n')
    sizes[#sizes + 1] = {name, tonumber(first), math.min(ready, cap), math.min(pending, cap)}
    low = '[' .. start .. '\n'
  end
end

-- Those of partitions are by task.
return {sizes_in(queue, '', '(~'), sizes_in(flow_index, 'p\t', '(p\n')}
