local names, plans, cursors, wake = unpack(KEYS)

local page = redis.call('ZRANGEBYLEX', names, '(' .. request[1], '+', 'LIMIT', 0, request[2])
return {
  page, batch('HMGET', plans, page), batch('HMGET', cursors, page), batch('ZMSCORE', wake, page),
}
