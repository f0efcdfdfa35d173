local flow, flow_index = unpack(KEYS)
--#include flow

local found = {}
for i, id in ipairs(request) do
  local ends, text = read_entry(id)
  if ends > now then found[#found + 1] = {i - 1, ends, text} end
end
return found
