"""Searching and counting a rhythm's firings between two bounds and outside an exclusion."""

from onbeat.model.durations import DAY
from onbeat.triggers.base import EARLIEST, LATEST, Rhythm
from onbeat.triggers.bitmaps import WHOLE_DAY, Firings, day_of, midnight_of, runs_of
from onbeat.triggers.limits import Limits

# A search gives up once it is this far from the first excluded firing and has also tried this many
# days, which lets a trigger that fires once in years look further.
HORIZON_MS = 3653 * DAY
FEWEST_DAYS = 100

# With more allowed spans than this in a day, one bitmap is quicker than counting in each.
_FEW_RUNS = 4


class Sieve:
    """Takes a whole day at each step, so its cost does not depend on how often the rhythm fires."""

    def __init__(self, rhythm: Rhythm, limits: Limits, since: int | None = None) -> None:
        self._rhythm = rhythm
        self._exclusion = limits.exclusion
        self.first = EARLIEST if limits.start is None else limits.start
        self.last = LATEST if limits.end is None else limits.end - (not rhythm.includes_end)
        if since is not None:
            self.first = max(self.first, since + 1)

    def allows(self, ms: int) -> bool:
        return self.first <= ms <= self.last and _holds(self._allowed_on(day_of(ms)), ms)

    def next_after(self, ms: int) -> int | None:
        firing = origin = self._rhythm.next_after(max(ms, self.first - 1))
        tried = 0
        while origin is not None and firing is not None and firing <= self.last:
            day = day_of(firing)
            if allowed := self._allowed_on(day):
                if _holds(allowed, firing):
                    return firing
                found = self._sifted(day, allowed, firing, self.last).earliest()
                if found is not None:
                    return midnight_of(day) + found
            tried += 1
            if tried >= FEWEST_DAYS and firing - origin > HORIZON_MS:
                break
            firing = self._rhythm.next_after(midnight_of(day + 1) - 1)
        return None

    def last_until(self, ms: int) -> int | None:
        firing = origin = self._rhythm.last_until(min(ms, self.last))
        tried = 0
        while origin is not None and firing is not None and firing >= self.first:
            day = day_of(firing)
            if allowed := self._allowed_on(day):
                if _holds(allowed, firing):
                    return firing
                found = self._sifted(day, allowed, self.first, firing).latest()
                if found is not None:
                    return midnight_of(day) + found
            tried += 1
            if tried >= FEWEST_DAYS and origin - firing > HORIZON_MS:
                break
            firing = self._rhythm.last_until(midnight_of(day) - 1)
        return None

    def count(self, after: int, until: int) -> int:
        after, until = max(after, self.first - 1), min(until, self.last)
        if self._exclusion is None:
            return self._rhythm.count(after, until)
        total = 0
        while (firing := self._rhythm.next_after(after)) is not None and firing <= until:
            day = day_of(firing)
            total += self._count_on(day, firing, until)
            after = midnight_of(day + 1) - 1
        return total

    def firings_on(self, day: int) -> Firings:
        return self._sifted(day, self._allowed_on(day), self.first, self.last)

    def _count_on(self, day: int, first: int, last: int) -> int:
        allowed, midnight = self._allowed_on(day), midnight_of(day)
        runs = runs_of(allowed, at_most=_FEW_RUNS)
        if runs is None:
            return self._sifted(day, allowed, first, last).total()
        spans = ((midnight + start * 1000, midnight + end * 1000 + 999) for start, end in runs)
        return sum(self._rhythm.count(max(a, first) - 1, min(b, last)) for a, b in spans)

    def _sifted(self, day: int, allowed: int, first: int, last: int) -> Firings:
        midnight = midnight_of(day)
        firings = self._rhythm.firings_on(day).during(allowed)
        return firings.between(first - midnight, last - midnight)

    def _allowed_on(self, day: int) -> int:
        excluded = self._exclusion._seconds_on(day) if self._exclusion else 0
        return WHOLE_DAY ^ excluded if excluded else WHOLE_DAY


def _holds(allowed: int, ms: int) -> bool:
    return allowed is WHOLE_DAY or bool(allowed >> ms % DAY // 1000 & 1)
