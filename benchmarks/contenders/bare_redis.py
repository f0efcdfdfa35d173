"""The bare loops on redis-py, with a script for each step."""

import time

import redis

from benchmarks.contenders.bare import BATCH, BareJobs

_CLAIM = f"""
local ids = redis.call('ZRANGEBYSCORE', 'due', 0, ARGV[2], 'LIMIT', 0, {BATCH})
if #ids == 0 then return {{{{}}, {{}}}} end
local leases, owners = {{}}, {{}}
for i, id in ipairs(ids) do
  leases[2 * i - 1], leases[2 * i], owners[2 * i - 1], owners[2 * i] = ARGV[3], id, id, ARGV[1]
end
redis.call('ZREM', 'due', unpack(ids))
redis.call('ZADD', 'leases', unpack(leases))
redis.call('HSET', 'owners', unpack(owners))
return {{ids, redis.call('HMGET', 'payloads', unpack(ids))}}
"""
_ACKNOWLEDGE = """
local owner, own = table.remove(ARGV), {}
for i, found in ipairs(redis.call('HMGET', 'owners', unpack(ARGV))) do
  if found == owner then own[#own + 1] = ARGV[i] end
end
redis.call('ZREM', 'leases', unpack(own))
redis.call('HDEL', 'owners', unpack(own))
redis.call('HDEL', 'payloads', unpack(own))
"""
# A script is atomic, so its read and its write are the compare-and-set.
_FIRE = f"""
local last = ARGV[1] - 1
local due = redis.call('ZRANGEBYSCORE', 'jobs', 0, last, 'WITHSCORES', 'LIMIT', 0, {BATCH})
local moved, runs = {{}}, {{}}
for i = 1, #due, 2 do
  moved[i], moved[i + 1] = due[i + 1] + 1, due[i]
  runs[i], runs[i + 1] = due[i] .. ':' .. due[i + 1], 'running'
end
if #due > 0 then
  redis.call('ZADD', 'jobs', unpack(moved))
  redis.call('HSET', 'runs', unpack(runs))
end
return due
"""
_FINISH = """
local now, ended, listed = table.remove(ARGV), {}, {}
for i, state in ipairs(redis.call('HMGET', 'runs', unpack(ARGV))) do
  if state == 'running' then
    local at = #ended
    ended[at + 1], ended[at + 2] = ARGV[i], 'succeeded'
    listed[at + 1], listed[at + 2] = now, ARGV[i]
  end
end
redis.call('HSET', 'runs', unpack(ended))
redis.call('ZADD', 'history', unpack(listed))
"""
_UNLOCK = "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])"


class Store(BareJobs):
    def __init__(self, url: str) -> None:
        self._client = client = redis.Redis.from_url(url)
        self._claim, self._acknowledge, self._fire, self._finish, self._unlock = map(
            client.register_script, (_CLAIM, _ACKNOWLEDGE, _FIRE, _FINISH, _UNLOCK)
        )

    def create(self) -> None:
        self._client.ping()

    def close(self) -> None:
        self._client.close()

    def add(self, tasks: list[tuple[int, str]]) -> None:
        payloads = dict(tasks)
        both = self._client.pipeline().hset("payloads", mapping=payloads)
        both.zadd("due", dict.fromkeys(payloads, time.time())).execute()

    def claim(self, owner: int) -> list[tuple[int, str]]:
        now = time.time()
        return list(zip(*self._claim(args=[owner, now, now + 30]), strict=True))

    def acknowledge(self, owner: int, ids: list[int]) -> None:
        self._acknowledge(args=[*ids, owner])

    def lock_and_unlock(self, name: str, holder: str) -> None:
        assert self._client.set(name, holder, nx=True, px=600_000)
        assert self._unlock([name], [holder])

    def declare(self, jobs: int) -> None:
        self._client.zadd("jobs", dict.fromkeys(range(jobs), 0))

    def fire(self, windows: int) -> list[tuple[int, int]] | None:
        due = list(map(int, self._fire(args=[windows])))
        return list(zip(due[::2], due[1::2], strict=True)) or None

    def finish(self, runs: list[tuple[int, int]]) -> None:
        self._finish(args=[*(f"{job}:{window}" for job, window in runs), time.time()])
