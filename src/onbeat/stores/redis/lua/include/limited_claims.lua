-- The steps of `stores/limited_claims.py` and `_policy/rates.py`, which explain them. A script that
-- includes this has included flow, and has the keys queue and keys.
local RECHECK_AFTER, RECHECK_AFTER_RENAME, FEWEST_LOOKED_AT, EXACT_ENTRIES = 250, 5000, 16, 64

-- What a task, or one of its partitions, may start. A rate is a count and a period.
local function read_allowance(names, rate, partition)
  local function entry_id(bucket, name)
    return partition and bucket .. '/' .. name .. '\t' .. partition or bucket .. '\t' .. name
  end
  local allowance = {rate = rate, held_until = 0, own = {}, all = {}, unused = math.huge}
  if rate then allowance.id, allowance.unused = entry_id('starts', names[1]), rate[1] end
  for i, name in ipairs(names) do
    allowance.held_until = math.max(allowance.held_until, (read_entry(entry_id('held', name))))
    local ends, log = 0, ''
    if rate then ends, log = read_entry(entry_id('starts', name)) end
    for at, count in string.gmatch(ends > now and log or '', '(%d+):(%d+)') do
      at, count = tonumber(at), tonumber(count)
      if i == 1 and at > now then at, allowance.has_changed = now, true end
      if at > now - rate[2] and at <= now then
        local entry = {at, count}
        if i == 1 then allowance.own[#allowance.own + 1] = entry end
        allowance.all[#allowance.all + 1], allowance.unused = entry, allowance.unused - count
      end
    end
  end
  return allowance
end

local function room_of(allowance)
  return allowance.held_until > now and 0 or math.max(allowance.unused, 0)
end

local function opens_at(allowance)
  local at, unused = now, allowance.unused
  if unused <= 0 then
    table.sort(allowance.all, function(a, b) return a[1] < b[1] end)
    for _, entry in ipairs(allowance.all) do
      unused = unused + entry[2]
      if unused > 0 then
        at = entry[1] + allowance.rate[2]
        break
      end
    end
  end
  return math.max(at, allowance.held_until)
end

-- Counts those of these runs that have not expired, writes the log, and returns their number.
local function count_starts(allowance, run_ids)
  local rate, log, starts = allowance.rate, allowance.own, 0
  for _, id in ipairs(run_ids) do
    if (expiry_of(id) or now) >= now then starts = starts + 1 end
  end
  if rate and starts > 0 then
    local step = #log >= EXACT_ENTRIES and math.max(math.floor(rate[2] / EXACT_ENTRIES), 1) or 1
    local last = log[#log]
    if not last or math.floor(last[1] / step) ~= math.floor(now / step) then
      last = {now, 0}
      log[#log + 1], allowance.all[#allowance.all + 1] = last, last
    end
    last[1], last[2] = now, last[2] + starts
    allowance.unused, allowance.has_changed = allowance.unused - starts, true
  end
  if allowance.has_changed then
    local texts = {}
    for i, entry in ipairs(log) do texts[i] = string.format('%.0f:%.0f', entry[1], entry[2]) end
    put_entry(allowance.id, now + rate[2], table.concat(texts, ' '))
  end
  return starts
end

local function first_in_line(parent, since, count, passed_over)
  local start, size, found = 't\t' .. parent .. '\t', count, {}
  for _ in pairs(passed_over) do size = size + 1 end
  local low, high = '[' .. start .. padded(since), '(' .. start .. padded(now + 1)
  for _, member in ipairs(redis.call('ZRANGEBYLEX', flow_index, low, high, 'LIMIT', 0, size)) do
    local partition = string.sub(member, #start + 2 * (TIME_DIGITS + 1) + 1)
    if #found < count and not passed_over[partition] then found[#found + 1] = partition end
  end
  return found
end

local function add_front(front, low, high, count)
  for _, member in ipairs(redis.call('ZRANGEBYLEX', queue, low, high, 'LIMIT', 0, count)) do
    local name, ready_at, id, job, key =
      string.match(member, '^([^\t]*)\t(%d+)\t([^\t]*)\t([^\t]*)\t(.*)$')
    local _, partition, position, parent = read_queue(name)
    front[#front + 1] = {
      member = member, id = id, job = job, key = key, partition = partition, parent = parent,
      has_position = position ~= '',
      ready_at = tonumber(ready_at), order = position .. ' ' .. ready_at .. id,
      is_free = key == '' or redis.call('HEXISTS', keys, job .. '\t' .. key .. '\trunning') == 0,
    }
  end
end

-- Lua's own comparison of texts follows the server's locale, which may pass over a "+".
local function comes_first(a, b)
  for i = 1, math.min(#a.order, #b.order) do
    local x, y = string.byte(a.order, i), string.byte(b.order, i)
    if x ~= y then return x < y end
  end
  return false
end

local function front_of(claim_request, names, partition, count)
  local rules, front = claim_request.partitions, {}
  if not rules.is_ordered then
    local name = '~' .. rules.job .. '\30' .. partition .. '\30\30' .. claim_request.lane
    add_front(front, '[' .. name, '(' .. name .. '\30', count)
    return front
  end
  for _, name in ipairs(names) do
    local start = '~' .. name .. '\30' .. partition .. '\30'
    add_front(front, '[' .. start .. '+', '(' .. start .. ':', count)
  end
  if #names > 1 then table.sort(front, comes_first) end
  return front
end

local function ready_of(claim_request, front, most)
  local ready = {}
  for _, run in ipairs(front) do
    if #ready >= most or run.ready_at > now then break end
    if run.is_free and run.parent == claim_request.lane then
      ready[#ready + 1] = run
    elseif claim_request.partitions.is_ordered then
      break
    end
  end
  return ready
end

-- The queue, the time and the task of a partition's next turn, or nil if it has no more runs.
local function next_turn(front, is_ordered)
  local parent, at, job
  for _, run in ipairs(front) do
    if not run.is_taken and not (is_ordered and parent) then
      local ready_at = run.is_free and run.ready_at or math.max(run.ready_at, now + RECHECK_AFTER)
      parent, at, job = run.parent, math.min(ready_at, at or ready_at), run.job
    end
  end
  return parent, at, job
end

-- Counts the partitions' starts, and sends them to the back. True if one has more ready in this
-- queue. Another queue with a ready run is added to `ask_again`.
local function give_next_turns(claim_request, visits, ask_again)
  local lane, turns, has_more = claim_request.lane, {}, false
  for i, visit in ipairs(visits) do
    if #visit.taken == 0 and #visit.offer > 0 then
      has_more = true
    else
      end_turn(lane, visit.partition)
      count_starts(visit.allowance, visit.taken)
      local rules = claim_request.partitions
      local parent, at, job = lane, now, rules.job
      if visit.front then parent, at, job = next_turn(visit.front, rules.is_ordered) end
      if parent and job ~= rules.job then
        turns[#turns + 1] = {i, lane, visit.partition, now + RECHECK_AFTER_RENAME}
      end
      if parent then
        at = math.max(at, opens_at(visit.allowance))
        turns[#turns + 1] = {#visit.taken * #visits + i, parent, visit.partition, at}
        has_more = has_more or (parent == lane and at <= now and #visit.taken < visit.free_slots)
        if parent ~= lane and at <= now then add_pair(ask_again, parent, now) end
      end
    end
  end
  table.sort(turns, function(a, b) return a[1] < b[1] end)
  for _, turn in ipairs(turns) do add_turn(turn[2], turn[3], turn[4]) end
  return has_more
end

-- Returns the runs, and whether another round may find more. `running` and `keyed` count each
-- partition's running runs, and those of them that have a key.
local function take_turns(claim_request, names, limit, running, keyed, ask_again)
  local rules, passed_over = claim_request.partitions, {}
  local most = rules.concurrency or math.huge
  for partition, count in pairs(running) do passed_over[partition] = count >= most or nil end
  for _, partition in ipairs(rules.paused) do passed_over[partition] = true end
  local count = math.max(limit, FEWEST_LOOKED_AT)
  local partitions = first_in_line(claim_request.lane, claim_request.since, count, passed_over)

  local ranks = {}
  for i, partition in ipairs(partitions) do
    ranks[partition] = (running[partition] or 0) * count + i
  end
  if next(running) then table.sort(partitions, function(a, b) return ranks[a] < ranks[b] end) end

  local visits, open = {}, {}
  for i, partition in ipairs(partitions) do
    visits[i] = {
      partition = partition, allowance = read_allowance(names, rules.rate, partition),
      free_slots = most - (running[partition] or 0), offer = {}, taken = {},
    }
    if room_of(visits[i].allowance) > 0 then open[#open + 1] = visits[i] end
  end
  local share = math.min(math.ceil(limit / math.max(#open, 1)), most)
  for _, visit in ipairs(open) do
    local size = share + 1 + (keyed[visit.partition] or 0)
    visit.front = front_of(claim_request, names, visit.partition, size)
    local room = math.min(share, visit.free_slots, room_of(visit.allowance))
    visit.offer = ready_of(claim_request, visit.front, room)
  end

  local taken = {}
  for round = 1, share do
    for _, visit in ipairs(open) do
      local run = #taken < limit and visit.offer[round]
      if run then taken[#taken + 1], visit.taken[round], run.is_taken = run, run.id, true end
    end
  end
  local has_more = give_next_turns(claim_request, visits, ask_again) or #partitions == count
  return taken, has_more and #taken < limit
end
