local live_counts = unpack(KEYS)

return batch('HMGET', live_counts, request)
