local meta = unpack(KEYS)

if redis.call('HEXISTS', meta, 'format') == 0 then
  -- Tokens start from the clock, so that they still grow after the server has lost its data.
  local token = string.format('%.0f', now * 1000)
  redis.call('HSET', meta, 'format', request[1], 'oldest_reader', request[2], 'token', token)
end
return redis.call('HMGET', meta, 'format', 'oldest_reader')
