"""What operators read and change."""

from onbeat.admin.admin import Admin
from onbeat.admin.records import JobRecord, NodeRecord, RunRecord

__all__ = ["Admin", "JobRecord", "NodeRecord", "RunRecord"]
