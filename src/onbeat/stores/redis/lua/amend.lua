local meta, nodes, manifests, names, plans, cursors, wake = unpack(KEYS)
local first_manifest = 8

if tonumber(redis.call('HGET', meta, 'revision') or 0) ~= request.revision then return 0 end
local in_use = {}
for _, record in ipairs(redis.call('HVALS', nodes)) do
  local node = cjson.decode(record)
  if node.state == 'alive' then in_use[node.manifest] = true end
end
for _, id in ipairs(request.drop) do
  if in_use[id] then return 0 end
end

allow_when_full(nodes)
local revision = redis.call('HINCRBY', meta, 'revision', 1)
for i = first_manifest, #KEYS do redis.call('DEL', KEYS[i]) end
batch('SREM', manifests, request.drop)
for i, manifest in ipairs(request.add) do
  local entries = {}
  for job, definition in pairs(manifest[2]) do
    entries[#entries + 1], entries[#entries + 2] = job, definition
  end
  redis.call('SADD', manifests, manifest[1])
  batch('HSET', KEYS[first_manifest + #request.drop + i - 1], entries)
end

for _, job in ipairs(request.jobs) do
  local cursor = job.cursor or string.match(redis.call('HGET', cursors, job.name), ' (.*)')
  redis.call('ZADD', names, 0, job.name)
  redis.call('HSET', plans, job.name, job.plan)
  redis.call('HSET', cursors, job.name, revision .. ' ' .. cursor)
  if job.wake_at then
    redis.call('ZADD', wake, job.wake_at, job.name)
  else
    redis.call('ZREM', wake, job.name)
  end
end
signal('jobs')
return 1
