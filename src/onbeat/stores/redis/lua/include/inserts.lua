-- Adds pending runs. A script that includes this has included write_runs, and has the key meta.

-- The last three are nil unless the caller gave them. `stores/inserts.py` explains the steps.
local RUN, MILLIS, IS_DELAY, KEEP, EXPIRES_AFTER, MAX_DELAY, UNIQUE_FOR = 1, 2, 3, 4, 5, 6, 7

-- Of two equal keys in a record, the later counts.
local function change(run, fields)
  run[RECORD] = string.sub(run[RECORD], 1, -2) .. fields .. '}'
end

local function set_position(run, position)
  local name, rest = string.match(run[PLACE], '^([^\t]*)(.*)$')
  local job, partition, _, parent = read_queue(name)
  name = '~' .. table.concat({job, partition, position, parent}, '\30')
  run[PLACE] = name .. rest
  change(run, ',"lane":' .. cjson.encode(name))
end

local last_positions = {}

local function place_last(run)
  local start = string.match(run[PLACE], '^(~[^\30]*\30[^\30]*\30)%?')
  if not start then return end
  local last = last_positions[start]
  if not last then
    local high, low = '(' .. start .. ':', '[' .. start .. '0'
    local member = redis.call('ZREVRANGEBYLEX', queue, high, low, 'LIMIT', 0, 1)[1]
    last = member and tonumber(string.sub(member, #start + 1, #start + 16)) or 0
  end
  last_positions[start] = math.max(last + 1, now * 1000)
  set_position(run, string.format('%016.0f', last_positions[start]))
end

-- Gives the run the id of a pending one, which it removes. Returns when the key was first enqueued.
local function take_place_of(run, id)
  local old = cjson.decode(take_pending(id)[RECORD])
  local _, old_partition, old_position = read_queue(old.lane)
  local _, partition, position = read_queue(run[PLACE])
  if partition and partition == old_partition and position ~= '' and old_position ~= '' then
    set_position(run, old_position)
  end
  run[ID], run[PLACE] = id, string.gsub(run[PLACE], '(\t%d+\t)[^\t]*', '%1' .. id, 1)
  local kept = ',"id":"%s","attempt":%d,"token":%.0f'
  change(run, string.format(kept, id, old.attempt or 0, old.token or 0))
  return old.started or now
end

local function add(insert, replaced_reason)
  local run, max_delay = insert[RUN], insert[MAX_DELAY]
  local waiting = pending_id(run[KEY])
  place_last(run)
  if waiting and insert[KEEP] then return waiting end
  local due = insert[IS_DELAY] and now + insert[MILLIS] or insert[MILLIS]
  local expires_from = due
  if waiting and (not max_delay or is_member(waiting)) then
    put(ended(take_pending(waiting), 'cancelled', replaced_reason))
    waiting = nil
  end
  if max_delay then
    local first_enqueued = waiting and take_place_of(run, waiting) or now
    due = math.min(due, first_enqueued + max_delay)
    expires_from = waiting and math.max(due, now) or due
    change(run, string.format(',"started":%.0f', first_enqueued))
  end
  if insert[EXPIRES_AFTER] then
    run[EXPIRES] = expires_from + insert[EXPIRES_AFTER]
    change(run, string.format(',"finished":%.0f', run[EXPIRES]))
  end
  put(moved(run, due))
  return run[ID]
end

local function add_unless_reserved(insert, replaced_reason)
  local entry = 'unique/' .. insert[RUN][KEY]
  local ends, id = read_entry(entry)
  if ends <= now then
    id = add(insert, replaced_reason)
    put_entry(entry, now + insert[UNIQUE_FOR], id)
  end
  return id
end

-- Returns the id of the run that stands for each.
local function add_all(inserts, replaced_reason)
  -- The first write adds, so that a server that is out of memory refuses the whole script.
  redis.call('HINCRBY', meta, 'enqueued', #inserts)
  local ids = {}
  for i, insert in ipairs(inserts) do
    ids[i] = (insert[UNIQUE_FOR] and add_unless_reserved or add)(insert, replaced_reason)
  end
  write(false)
  return ids
end
