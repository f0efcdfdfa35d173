"""The other libraries that each store has. They are installed by the `bench` extra."""

from benchmarks.contenders.base import Queue


def on(store: str, *, slow_handlers: bool = False) -> list[Queue]:
    """For `slow_handlers`, those that run few at a time get as many places as our default pool."""
    from benchmarks.contenders.with_apscheduler import Apscheduler
    from benchmarks.contenders.with_celery import Celery
    from benchmarks.contenders.with_docket import Pydocket
    from benchmarks.contenders.with_huey import Huey
    from benchmarks.contenders.with_pgqueuer import Pgqueuer

    huey, celery = (Huey(16), Celery(32)) if slow_handlers else (Huey(), Celery())
    apscheduler = Apscheduler(32) if slow_handlers else Apscheduler()
    return {
        "PostgreSQL": [Pgqueuer(), apscheduler],
        "Redis": [huey, Pydocket(), celery, apscheduler],
        "SQLite": [huey, apscheduler],
    }[store]
