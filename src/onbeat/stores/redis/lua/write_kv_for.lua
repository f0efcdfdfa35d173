local claims, notes, note_index = unpack(KEYS)
--#include claims
--#include kv
local id, token, changes = unpack(request)

if not is_held(redis.call('HGET', claims, id), token) then return 0 end
allow_when_full(notes)
write_entries(changes)
return 1
