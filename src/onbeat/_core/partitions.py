"""Where a partition's runs wait. These names are a stored format.

A run that has a partition does not wait in the queue that claims ask for, but in one of its own
*below* that. Its `queue` then has four parts: its task, its partition, its position, and the
*parent* queue. Such names sort after all others, so that a survey can leave them out, and those of
one task or one partition lie together.

Only the runs of an ordered task have a position, and they sort by it.
"""

from typing import NamedTuple

LONGEST_PARTITION = 128

# Every other queue's name must begin with an earlier character.
FIRST_PARTITIONED = "~"
# It does not print, so no name has it.
_SEPARATOR = "\x1e"

# In place of a position: the store is to put the run behind the others of its partition.
LAST = "?"
# Comes before the position of a run that has been claimed, which thus sorts before all others.
_BEGUN = "+"
_POSITION_DIGITS = 16
# Positions follow the store's clock, so that runs under a task's old and new names compare.
_POSITIONS_IN_A_MILLISECOND = 1000

# The names from the first up to, but without, the second.
NameRange = tuple[str, str]


class PartitionQueue(NamedTuple):
    """What the `queue` of a run with a partition says."""

    job: str
    partition: str
    position: str
    parent: str

    @property
    def name(self) -> str:
        return FIRST_PARTITIONED + _SEPARATOR.join(self)

    def as_begun(self) -> "PartitionQueue":
        """The same, for a run that holds back the others of an ordered partition."""
        if not self.position or self.position.startswith(_BEGUN):
            return self
        return self._replace(position=_BEGUN + self.position)

    def as_enqueued(self) -> "PartitionQueue":
        """The same, with the position that the run had at first."""
        return self._replace(position=self.position.removeprefix(_BEGUN))


def partition_queue(name: str) -> PartitionQueue | None:
    """Read a run's `queue`. None if the run has no partition."""
    if name[:1] != FIRST_PARTITIONED:
        return None
    parts = name[1:].split(_SEPARATOR)
    return PartitionQueue(*parts) if len(parts) == len(PartitionQueue._fields) else None


def parent_queue(name: str) -> str:
    """The queue that claims ask for, to get a run that has this `queue`."""
    below = partition_queue(name)
    return below.parent if below else name


def all_partitions(job: str) -> str:
    """The name under which listings give the runs of all a task's partitions, as one queue."""
    return f"{FIRST_PARTITIONED}{job}{_SEPARATOR}"


def job_of_partitions(name: str) -> str | None:
    """The task of a name from `all_partitions`, or of a queue below that. None for any other."""
    return name[1:].partition(_SEPARATOR)[0] if name[:1] == FIRST_PARTITIONED else None


def range_of_task(job: str) -> NameRange:
    """The queues of all a task's partitions."""
    return all_partitions(job), f"{FIRST_PARTITIONED}{job}\x1f"


def range_of_partition(job: str, partition: str) -> NameRange:
    """The queues of all of one partition's runs."""
    start = f"{all_partitions(job)}{partition}"
    return start + _SEPARATOR, start + "\x1f"


def range_of_ordered(job: str, partition: str, *, begun: bool = True) -> NameRange:
    """The queues of a partition's ordered runs, with or without those that have been claimed."""
    start = f"{all_partitions(job)}{partition}{_SEPARATOR}"
    return start + (_BEGUN if begun else "0"), start + ":"


def range_of_unordered(job: str, partition: str, parent: str) -> NameRange:
    """The one queue of a partition's runs that are below `parent` and have no position."""
    name = PartitionQueue(job, partition, "", parent).name
    return name, name + _SEPARATOR


def position_at(time: int) -> str:
    """The position of the first run that is enqueued at this time."""
    return f"{time * _POSITIONS_IN_A_MILLISECOND:0{_POSITION_DIGITS}d}"


def position_after(last: str, now: int) -> str:
    """The position for a new run. `last` is that of the partition's last one, or is empty."""
    following = f"{int(last[:_POSITION_DIGITS] or 0) + 1:0{_POSITION_DIGITS}d}"
    return max(following, position_at(now))
