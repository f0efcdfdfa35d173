"""What is wrong with a cluster, why, and what to do about it."""

from onbeat.admin.doctor.examination import Doctor

__all__ = ["Doctor"]
