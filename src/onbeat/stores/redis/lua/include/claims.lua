-- A value of `claims` is "token started node", the job, the cancel reason and the progress, joined
-- by tabs. The last two are JSON or empty; the progress lists a run's `reason`, `progress` and
-- `output`. Kept there, they end with the claim at no cost. For a run with a partition, the job
-- is followed by the byte 30, a "k" if the run has a key or else a "-", an "o" if it is ordered or
-- else a "-", and the partition.

-- The part that never changes, the cancel reason and the progress.
local function read_claim(claim)
  return string.match(claim, '^([^\t]*\t[^\t]*)\t([^\t]*)\t(.*)$')
end

-- `token` ends with a space.
local function is_held(claim, token)
  return claim and string.sub(claim, 1, #token) == token
end
