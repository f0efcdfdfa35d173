local meta, nodes, live, queue, claims, keys, flow, flow_index = unpack(KEYS)
--#include flow
--#include limited_claims
local manifest = KEYS[9]
-- `starts` has pairs of a queue and a time, or is nil for a survey.
local node, claim_requests, starts = request[1], request[2], request[3]

local function from(time)
  return string.format('\t%015.0f', time)
end

local future = from(now + 1)

local function first_of(low, high)
  local member = redis.call('ZRANGEBYLEX', queue, low, high, 'LIMIT', 0, 1)[1]
  if not member then return nil, false end
  local queue_name, ready_at = string.match(member, '^([^\t]*)\t(%d+)')
  return queue_name, tonumber(ready_at)
end

local heads, has_partitions = {}, false

local function add_head(queue_name, first)
  local upcoming = first
  if first <= now then
    upcoming = select(2, first_of('[' .. queue_name .. future, '(' .. queue_name .. '\n'))
  end
  heads[#heads + 1] = {queue_name, first, upcoming}
end

if starts then
  for _, start in ipairs(starts) do
    local queue_name, first = first_of('[' .. start[1] .. from(start[2]), '(' .. start[1] .. '\n')
    if queue_name then add_head(queue_name, first) end
  end
else
  local queue_name, first = first_of('-', '+')
  while queue_name do
    has_partitions = string.sub(queue_name, 1, 1) == '~'
    if has_partitions then break end
    add_head(queue_name, first)
    queue_name, first = first_of('[' .. queue_name .. '\n', '+')
  end
end

local members, ids, owners = {}, {}, {}

-- How many runs these jobs have running, with those that this call has taken. Also how many each
-- partition has, how many of those have a key, and how many runs are ordered.
local function count_running(names)
  local counted, count, running, keyed, ordered = {}, 0, {}, {}, 0
  for _, name in ipairs(names) do counted[name] = true end
  for _, claim in ipairs(redis.call('HVALS', claims)) do
    local job, mark, order, partition =
      string.match(claim, '\t([^\t\30]*)\30?([^\t]?)([^\t]?)([^\t]*)')
    if counted[job] then count = count + 1 end
    if counted[job] and mark ~= '' then
      running[partition] = (running[partition] or 0) + 1
      keyed[partition] = (keyed[partition] or 0) + (mark == 'k' and 1 or 0)
      ordered = ordered + (order == 'o' and 1 or 0)
    end
  end
  for _, job in ipairs(owners) do
    if counted[job] then count = count + 1 end
  end
  return count, running, keyed, ordered
end

-- Marks the key as running, unless it already is.
local function takes_key(job, key, id)
  if key == '' then return true end
  local name = job .. '\t' .. key
  if redis.call('HEXISTS', keys, name .. '\trunning') == 1 then return false end
  redis.call('HDEL', keys, name .. '\tpending')
  redis.call('HSET', keys, name .. '\trunning', id)
  return true
end

-- Takes ready runs from one queue, until this call has `total` in all.
local function take(queue_name, since, total)
  local low, high = '[' .. queue_name .. from(since), '(' .. queue_name .. future
  local at, after_time = #ids, #queue_name + #future + 1
  local size = total - at
  while at < total do
    local page = redis.call('ZRANGEBYLEX', queue, low, high, 'LIMIT', 0, size)
    local page_ids, jobs, page_keys = {}, {}, {}
    for i, member in ipairs(page) do
      page_ids[i], jobs[i], page_keys[i] =
        string.match(member, '^\t([^\t]*)\t([^\t]*)\t(.*)$', after_time)
    end
    for i, declared in ipairs(batch('HMGET', manifest, jobs)) do
      if declared and at < total and takes_key(jobs[i], page_keys[i], page_ids[i]) then
        at = at + 1
        members[at], ids[at], owners[at] = page[i], page_ids[i], jobs[i]
      end
    end
    if #page < size then return end
    low, size = '(' .. page[#page], math.max(size, 200)
  end
end

local has_flow, ask_again = redis.call('EXISTS', flow) == 1, {}

local function take_from_partitions(claim_request, names, limit, running, keyed)
  local taken, has_more = take_turns(claim_request, names, limit, running, keyed, ask_again)
  for _, run in ipairs(taken) do
    takes_key(run.job, run.key, run.id)
    redis.call('ZREM', flow_index, partitioned_member(run.member))
    local at = #ids + 1
    members[at], ids[at] = run.member, run.id
    local marks = (run.key == '' and '-' or 'k') .. (run.has_position and 'o' or '-')
    owners[at] = run.job .. '\30' .. marks .. run.partition
  end
  return has_more
end

local function serve(claim_request)
  local rules, most = claim_request.partitions, claim_request.most_running
  local limit = claim_request.limit
  if rules and redis.call('HEXISTS', manifest, rules.job) == 0 then return end
  local names, is_limited = claim_request.aliases, rules or claim_request.rate
  if claim_request.job then table.insert(names, 1, claim_request.job) end
  if is_limited then allow_when_full(flow) end
  local allowance = (is_limited or has_flow) and read_allowance(names, claim_request.rate)
  if allowance then limit = math.min(limit, room_of(allowance)) end
  local count, running, keyed, ordered, has_more
  if limit > 0 and (most or rules) then count, running, keyed, ordered = count_running(names) end
  if limit > 0 and most then limit = math.min(limit, most - count) end
  if limit > 0 and rules and rules.waits_for_unordered and ordered < count then limit = 0 end
  local before = #ids
  if limit > 0 and rules then
    has_more = take_from_partitions(claim_request, names, limit, running, keyed)
  elseif limit > 0 then
    take(claim_request.lane, claim_request.since, before + limit)
  end
  if not is_limited then return end
  local starts = count_starts(allowance, {unpack(ids, before + 1)})
  local at = opens_at(allowance)
  if at > now or has_more or starts < #ids - before then
    add_pair(ask_again, claim_request.lane, at)
  end
end

local function first_turn(parent, since)
  local start = 't\t' .. parent
  local member = first_in_flow('[' .. start .. from(since), '(' .. start .. '\n')
  return member and tonumber(string.match(member, '^%d+', #start + 2)) or false
end

local function add_head_of_turns(parent, since)
  local first = first_turn(parent, since)
  if not first then return end
  heads[#heads + 1] = {parent, first, first_turn(parent, math.max(now + 1, since))}
end

for _, claim_request in ipairs(live_node(nodes, node) and claim_requests or {}) do
  serve(claim_request)
end
if has_partitions then
  local member = first_in_flow('[t\t', '(t\n')
  while member do
    local parent = string.match(member, '^t\t([^\t]*)')
    add_head_of_turns(parent, 0)
    member = first_in_flow('[t\t' .. parent .. '\n', '(t\n')
  end
else
  for _, claim_request in ipairs(claim_requests) do
    if claim_request.partitions then
      add_head_of_turns(claim_request.lane, starts and claim_request.since or 0)
    end
  end
end
if #ids == 0 then return {now, 0, {}, heads, ask_again} end

-- First, because a server that is out of memory lets a script go on once it has freed some.
batch('ZREM', queue, members)
if has_flow and first_in_flow('[x\t', '(x\n') then
  for _, id in ipairs(ids) do clear_expiry(id) end
end
local token = redis.call('HINCRBY', meta, 'token', 1)
-- `include/claims.lua` describes a claim.
local claim, new_claims = string.format('%.0f %.0f ', token, now) .. node .. '\t', {}
for i, id in ipairs(ids) do
  new_claims[2 * i - 1], new_claims[2 * i] = id, claim .. owners[i] .. '\t\t'
end
batch('HSET', claims, new_claims)
return {now, token, batch('HMGET', live, ids), heads, ask_again}
