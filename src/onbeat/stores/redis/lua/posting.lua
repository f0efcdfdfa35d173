-- Adds lines to memos. Each post is an id and a line.
-- A script that includes this includes positions and waking, and has the keys cursors and memos.
local function post(posts)
  local ids, lines = {}, {}
  for _, each in ipairs(posts) do
    local id = each[1]
    if not lines[id] then ids[#ids + 1], lines[id] = id, {} end
    table.insert(lines[id], each[2])
  end
  local old_memos, new_memos, new_cursors, wakes = batch('HMGET', memos, ids), {}, {}, {}
  for i, stored in ipairs(batch('HMGET', cursors, ids)) do
    if stored then
      add_pair(new_memos, ids[i], (old_memos[i] or '') .. table.concat(lines[ids[i]]))
      add_pair(new_cursors, ids[i], next_position(stored, nil, #lines[ids[i]]))
      add_pair(wakes, now, ids[i])
    end
  end
  if #wakes == 0 then return end
  batch('HSET', memos, new_memos)
  batch('HSET', cursors, new_cursors)
  set_wakes(wakes)
  signal('jobs')
end
