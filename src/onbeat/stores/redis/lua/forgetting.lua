-- Deletes finished runs, given their members of the index by job.
local function forget(members)
  local ids, by_state = {}, {}
  for i, member in ipairs(members) do
    local rest, id = string.match(member, '(\t[^\t]*\t%d+\t(.*))$')
    ids[i], by_state[i] = id, '*' .. rest
  end
  batch('HDEL', history, ids)
  batch('ZREM', history_index, members)
  batch('ZREM', history_index, by_state)
  batch('ZREM', history_ages, members)
  return #members
end
