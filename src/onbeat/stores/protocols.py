"""The store boundary: atomic promises and listings, with no policy.

A store serves one namespace and may be called from several threads. Building one does no I/O; the
first call creates or migrates what it needs. Any call may raise `StoreError`, within the deadline,
and a write may then have happened or not. `onbeat.testing.StoreContract` checks all of this.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from onbeat.model.operations import (
    Amendment,
    Catalog,
    Claimed,
    Fired,
    Firing,
    HistoryGroup,
    Members,
    Position,
    Pulse,
    Taken,
    Topic,
    Want,
)
from onbeat.model.records import Job, Node, NodeState, Run, RunState


@dataclass(frozen=True)
class StoreOptions:
    namespace: str = "default"
    # Seconds that one call may take.
    deadline: float = 5
    # Replaces the store's clock, for tests.
    clock: Callable[[], int] | None = None


class Listener(Protocol):
    """Wake-ups. They only shorten a sleep, so they may be merged, repeated or lost."""

    def wait(self, seconds: float) -> set[Topic]:
        """What has happened since the last call, waiting up to `seconds` for anything."""

    def close(self) -> None: ...


class Reader(Protocol):
    """Listings."""

    def members(self) -> Members:
        """Every node on record, and the ids of the manifests, each in order of id."""

    def catalog(self) -> Catalog:
        """The manifests. They are no older than the revision."""

    def jobs(self, after: str, limit: int) -> list[Job]:
        """Jobs whose names come after `after`, in order of code points."""

    def runs(
        self, job: str | None, state: RunState | None, before: Position | None, limit: int
    ) -> list[Run]:
        """Live and finished runs, from the highest position down."""

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        """The runs that these nodes have claimed and not settled."""


class Store(Reader, Protocol):
    """The engine's writes."""

    def migrate(self) -> int:
        """Create or upgrade the store, and return its format version. Safe under a race."""

    def migration_script(self) -> str | None:
        """The SQL that `migrate` runs on an empty store, if there is any. It does no I/O."""

    def join(self, node: Node) -> Pulse:
        """Record a node and start its lease, or update and renew one that is still alive.

        It serialises with `amend`: a manifest that is found after this call is not dropped.
        """

    def renew(self, node: Node) -> Pulse:
        """Set `seen` and `skew`, unless the node has ended or is unknown."""

    def end_node(self, node_id: str, state: NodeState, seen: int | None) -> bool:
        """Mark a live node dead or left, for good, unless it was seen other than at `seen`.

        Once this returns true, `running` shows every run that the node will ever hold.
        """

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        """Delete the records of those of these nodes that have ended."""

    def amend(self, amendment: Amendment) -> bool:
        """Apply it whole and raise the revision by one, which becomes each changed job's version.

        Nothing changes if the revision has moved, or if a live node has a manifest to be dropped.
        """

    def take_due(self, node: Node, limit: int, hold: int) -> Taken:
        """Take jobs in the node's manifest whose `wake_at` has come, earliest first.

        Their `wake_at` moves `hold` ahead, so that other planners take other jobs. This only
        shares out the work: it is `fire` that decides. A node that has ended takes nothing.
        """

    def fire(self, node: Node, firings: Sequence[Firing], blocked_reason: str) -> Fired:
        """Apply each firing whose version and cursor still hold, whole, if the node is alive.

        A blocked run goes to the history as `skipped`, with `blocked_reason`.
        """

    def claim(self, node: Node, wants: Sequence[Want]) -> Claimed:
        """Give a live node pending runs that are ready, of jobs in its manifest, earliest first.

        Each becomes `running`, with its node, start, next attempt, and a token above those of all
        earlier claims.
        """

    def settle(self, runs: Sequence[Run], /) -> list[str]:
        """Replace each run that is running under the same token; return the ids of the others.

        A pending replacement goes back to its lane, and a final one moves to the history.
        """

    def prune_history(self, before: int, limit: int) -> int:
        """Delete up to `limit` runs that finished before `before`; return how many."""

    def trim_history(self, groups: Sequence[HistoryGroup], keep: int, limit: int) -> int:
        """Delete up to `limit` runs that are not among their group's `keep` highest."""

    def compact(self) -> None:
        """Reclaim the space of old rows, where the server is too slow to do it unasked."""

    def listen(self) -> Listener | None:
        """Start listening for wake-ups, or return None where there are none."""

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""


def all_jobs(reader: Reader, page: int = 2000) -> Iterator[Job]:
    after = ""
    while jobs := reader.jobs(after, page):
        yield from jobs
        if len(jobs) < page:
            return
        after = jobs[-1].name


def highest(runs: Iterable[Run], limit: int) -> list[Run]:
    """Merge listings. A run that finished between two reads appears once, as it was read last."""
    merged = {run.id: run for run in runs}
    return sorted(merged.values(), key=lambda run: (run.due, run.id), reverse=True)[:limit]
