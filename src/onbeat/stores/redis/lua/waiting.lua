local queue, flow_index, live = unpack(KEYS)
local low, high, limit, is_partitioned = unpack(request)

local index, ids, records = is_partitioned and flow_index or queue, {}, {}
local members = redis.call('ZRANGEBYLEX', index, low, high, 'LIMIT', 0, limit)
local fields = is_partitioned and '[^\t]*$' or '^[^\t]*\t%d+\t([^\t]*)'
for i, member in ipairs(members) do ids[i] = string.match(member, fields) end
for i, record in ipairs(batch('HMGET', live, ids)) do
  -- A producer of format 1 cancels a run without knowing of its partition.
  if record then records[#records + 1] = record else redis.pcall('ZREM', index, members[i]) end
end
return records
