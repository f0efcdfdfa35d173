"""Saying what a change did, and what may keep it from having the expected effect."""

from contextlib import suppress

from onbeat.admin import Admin, JobRecord
from onbeat.cli.output import write
from onbeat.cli.text import inert
from onbeat.model.errors import StoreError


def say_outcome(changed: bool, done: str, already: str) -> None:
    write(inert(f"{done}." if changed else f"{already}, so nothing changed.") + "\n")


def jobs_afterwards(admin: Admin) -> list[JobRecord] | None:
    """None if the store fails: the change is made, and status 1 would have a script repeat it."""
    with suppress(StoreError):
        return admin.jobs()
    return None


def job_afterwards(admin: Admin, name: str) -> JobRecord | None:
    jobs = jobs_afterwards(admin) or []
    return next((job for job in jobs if name in (job.name, *job.aliases)), None)
