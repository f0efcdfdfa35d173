-- A node of format 1 checks the format and joins in two calls, so an upgrade can come between them.
-- Its record lacks `format`. Once it is marked dead it joins anew, and that check refuses it.
local function end_old_nodes()
  for _, record in ipairs(redis.call('HVALS', nodes)) do
    if not string.find(record, '"format":', 1, true) then
      local node = cjson.decode(record)
      if node.state == 'alive' then
        node.state = 'dead'
        redis.call('HSET', nodes, node.id, cjson.encode(node))
      end
    end
  end
end
