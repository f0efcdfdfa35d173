"""How many runs of a lane may be claimed before they have a slot."""

from onbeat.model.records import Run

# Seconds of work, at the speed that the lane's handlers have lately shown.
_WORTH = 0.03
_MOST = 400
# Seconds after which a run that still has no slot is handed back.
PATIENCE = 0.1


def sets_pace(run: Run) -> bool:
    """Whether more like it may be fetched ahead. A claim ends a caller's say over a keyed run."""
    return run.failover and run.payload is not None and run.key is None


class Paces:
    def __init__(self) -> None:
        # For each lane: how many runs have lately ended, and for how long they had their slots.
        self._lanes: dict[str, list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def note(self, lane: str, seconds: float) -> None:
        pace = self._lanes.get(lane) or self._lanes.setdefault(lane, [0, 0])
        pace[0] += 1
        pace[1] += seconds

    def age(self) -> None:
        """With each claim, what came before counts half."""
        self._lanes = {
            lane: [runs / 2, seconds / 2]
            for lane, (runs, seconds) in self._lanes.items()
            if runs > 1
        }

    def forget(self, lane: str) -> None:
        self._lanes.pop(lane, None)

    def allowance(self, lane: str, slots: int, most: int) -> int:
        """It grows in steps, since a few quick runs say little about the next hundreds."""
        runs, seconds = self._lanes.get(lane, (0, 0))
        in_time = _WORTH * slots * runs / seconds if seconds else most
        return int(min(in_time, 2 * runs, most, _MOST))
