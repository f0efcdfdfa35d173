local meta = unpack(KEYS)

return revision(meta)
