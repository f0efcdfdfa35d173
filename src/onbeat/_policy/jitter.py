"""`jitter`: by how much a window starts after its time, so that like schedules do not all coincide.

The planner fires the window that much later. To fire it on time and have the run wait would make
the run before it, which also started late, seem to overlap.
"""

from onbeat._core.definitions import fingerprint
from onbeat._core.records import Job
from onbeat.triggers.schedule import Schedule

# Of the time until the next window. The rest is for the planner and the claim.
_LARGEST_SHARE = 0.9


def start_time(job: Job, schedule: Schedule | None, jitter: int, due: int) -> int:
    """When the job's window at `due` may start. Every node and every release gives the same."""
    if not (jitter and schedule):
        return due
    if (following := schedule.next_after(due)) is not None:
        jitter = min(jitter, int((following - due) * _LARGEST_SHARE))
    digits = fingerprint(f"{job.name}\t{job.key}")
    return due + jitter * int(digits, 16) // int(16 ** len(digits))
