"""The arithmetic of a job's concurrency limit."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from onbeat.model.operations import Want


def counted_jobs(want: Want) -> set[str]:
    return {name for name in (want.job, *want.aliases) if name is not None}


def within_limit(want: Want, running: Counter[str]) -> Want:
    if want.most_running is None:
        return want
    room = want.most_running - sum(running[name] for name in counted_jobs(want))
    return replace(want, limit=max(min(want.limit, room), 0))


def in_rounds(wants: Sequence[Want]) -> list[list[Want]]:
    """Wants that share a limit go in turn, since each has the room that the last one left."""
    rounds: list[list[Want]] = [[]]
    next_free: Counter[str] = Counter()
    for want in wants:
        names = counted_jobs(want) if want.most_running is not None else ()
        turn = max((next_free[name] for name in names), default=0)
        if turn == len(rounds):
            rounds.append([])
        rounds[turn].append(want)
        for name in names:
            next_free[name] = turn + 1
    return rounds
