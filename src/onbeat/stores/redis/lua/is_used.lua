local meta, nodes = unpack(KEYS)

return revision(meta) + redis.call('EXISTS', nodes)
