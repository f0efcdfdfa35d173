"""onbeat as a Django app, whose `app` is the project's `Scheduler`.

    # settings.py
    INSTALLED_APPS = ["onbeat.integrations.django", ...]
    ONBEAT = {"WORKERS": 8}  # Optional: the options of `Scheduler`, in upper case.

    # shop/jobs.py or shop/tasks.py, which are imported at start-up
    from onbeat.integrations.django import app

    @app.task(retries=5)
    def cancel_unpaid(order_id: int) -> None: ...

`manage.py migrate` creates onbeat's tables, and `manage.py onbeat run` runs a node. The store is
the "default" database, unless `ONBEAT` names another `DATABASE` or a `STORE`. An enqueue, or any
other change, inside `transaction.atomic()` happens only if the block commits. Under Django's test
runner, `app` never uses the real store.

`TEST_STORE` is the store under that runner, by default "memory://". Two defaults differ from a
`Scheduler`'s: `TIMEZONE` is the project's `TIME_ZONE` if it sets one, and `ASYNC_WORKERS` is 16.
`CARRY` also takes the dotted paths of context variables.

`Backend` runs the tasks of `django.tasks`, and `onbeat.integrations.django.urls` is the console.

A task's call in a block on the store's database is written on Django's connection. Any other call
is answered at once, and made after every open block has committed, before your own `on_commit`
hooks. Nothing is locked meanwhile, so a run that `cancel` or `reschedule` found pending can still
start, which is logged. `status()`, `get_result` and `get_schedule` show the open block's changes,
but `result()` and a batch's counts show only what has committed.

onbeat opens its own connections as `DATABASES` describes them, with `assume_role`. A backend that
overrides `get_connection_params` or `get_new_connection`, as those for RDS IAM do, is asked for
each password. While nodes of an older format are alive, `migrate` only warns, and the first new
node does the upgrade.

In a test without a `Harness`, a `TestCase` rolls back what its tasks' calls have stored, and keeps
what `setUpTestData` has stored for its class. A `TransactionTestCase` deletes the run-time
schedules, and leaves the runs. Under a harness in a `TestCase`, the application's outermost
`atomic()` block counts as a transaction.

In this package, settings.py reads the settings, and scheduler.py builds `app` from them. blocks.py
and operating.py make changes wait for a commit, completing.py is `current_run().transaction()`, and
connections.py looks after the ORM's connections. discovery.py imports the apps' modules, results.py
reads runs for backend.py, and rollbacks.py undoes a `TestCase`'s changes to a store in memory.
operations.py is for a project's migrations. It may import any other part of onbeat.
"""

from typing import TYPE_CHECKING

import django

from onbeat._app.scheduler import Scheduler

__all__ = ["Backend", "app"]
if django.VERSION < (6,):
    __all__.remove("Backend")

if TYPE_CHECKING:
    from onbeat.integrations.django.backend import Backend

    app: Scheduler
else:

    def __getattr__(name: str) -> object:
        """`app` is built on first use, because it needs the settings. `Backend` needs Django 6."""
        if name == "Backend":
            from onbeat.integrations.django.backend import Backend

            return Backend
        if name != "app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from onbeat.integrations.django.scheduler import project_scheduler

        return project_scheduler()
