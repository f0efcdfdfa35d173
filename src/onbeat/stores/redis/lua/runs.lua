local live, live_index, claims, history, history_index = unpack(KEYS)
local records, held = {}, {}

local function ids_in(index, top, bottom)
  local members = redis.call('ZREVRANGEBYLEX', index, top, bottom, 'LIMIT', 0, request.limit)
  local ids = {}
  for i, member in ipairs(members) do ids[i] = string.match(member, '\t([^\t]*)$') end
  return ids, members[#members]
end

local top = request.live and request.live[1]
while top and #records < request.limit do
  local ids, last = ids_in(live_index, top, request.live[2])
  local found, found_claims = batch('HMGET', live, ids), batch('HMGET', claims, ids)
  for i = 1, #ids do
    if not (request.only_pending and found_claims[i]) then
      records[#records + 1], held[#held + 1] = found[i], found_claims[i]
    end
  end
  top = last and '(' .. last
end

for _, span in ipairs(request.final) do
  for _, record in ipairs(batch('HMGET', history, (ids_in(history_index, span[1], span[2])))) do
    records[#records + 1], held[#held + 1] = record, false
  end
end
return {records, held}
