"""`Admin`, with which operators read and change a cluster, and the records that it returns.

`admin.py` is the facade. Its methods call the functions in `jobs`, `runs`, `batches`, `graphs`,
`overview`, `work`, `dead_letters`, `controls`, `schedules`, `importing` and `doctor`, which share
the `AdminContext` of `access.py`. `views` turns what the store keeps into `records`, `directory`
caches the jobs, and `health` has the checks that the doctor and the alerts share.

This package may import `_jobfiles`, `_transfer` and the layers below the application's. It never
imports `_app`, because it must work without the application's code.
"""

from onbeat._transfer.stream import RecordCounts
from onbeat.admin.admin import Admin
from onbeat.admin.records import (
    ActivityRecord,
    AttemptRecord,
    BatchRecord,
    ChangeRecord,
    Decision,
    DifferenceRecord,
    FailedRunsRecord,
    FindingRecord,
    GraphJobRecord,
    GraphRecord,
    GroupRecord,
    ImportRecord,
    JobRecord,
    NodeRecord,
    Page,
    PeriodRecord,
    PreviewRecord,
    QueueRecord,
    RetryCount,
    RunRecord,
    ShardRecord,
    StepRecord,
    SummaryRecord,
    WindowRecord,
)
from onbeat.tasks.schedules import ScheduleRecord

__all__ = [
    "ActivityRecord",
    "Admin",
    "AttemptRecord",
    "BatchRecord",
    "ChangeRecord",
    "Decision",
    "DifferenceRecord",
    "FailedRunsRecord",
    "FindingRecord",
    "GraphJobRecord",
    "GraphRecord",
    "GroupRecord",
    "ImportRecord",
    "JobRecord",
    "NodeRecord",
    "Page",
    "PeriodRecord",
    "PreviewRecord",
    "QueueRecord",
    "RecordCounts",
    "RetryCount",
    "RunRecord",
    "ScheduleRecord",
    "ShardRecord",
    "StepRecord",
    "SummaryRecord",
    "WindowRecord",
]
