"""What operators read and change."""

from onbeat.admin.admin import Admin
from onbeat.admin.records import (
    ChangeRecord,
    Decision,
    DifferenceRecord,
    ImportRecord,
    JobRecord,
    NodeRecord,
    RunRecord,
    ScheduleRecord,
    ShardRecord,
)

__all__ = [
    "Admin",
    "ChangeRecord",
    "Decision",
    "DifferenceRecord",
    "ImportRecord",
    "JobRecord",
    "NodeRecord",
    "RunRecord",
    "ScheduleRecord",
    "ShardRecord",
]
