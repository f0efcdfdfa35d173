"""When Django starts, the scheduler is built and the jobs are found, but no node starts."""

import logging
from typing import Any

import django
from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models.signals import post_migrate

from onbeat._core.errors import UpgradeBlocked
from onbeat.integrations.django.discovery import import_declaring_modules
from onbeat.integrations.django.rollbacks import drop_schedules
from onbeat.integrations.django.scheduler import project_scheduler
from onbeat.integrations.django.settings import APP_NAME, carried_variables

log = logging.getLogger("onbeat")


class OnbeatConfig(AppConfig):
    """The app's configuration, which imports the `jobs.py` and `tasks.py` of each installed app."""

    name = APP_NAME
    label = "onbeat"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        app = project_scheduler()
        if carry := carried_variables():
            app._configure({"carry": carry})
        checks.register(_check_sqlite)
        post_migrate.connect(_create_tables, sender=self)
        post_migrate.connect(_flush_in_tests, sender=self)
        modules = import_declaring_modules()
        if django.VERSION >= (6,) and settings.is_overridden("TASKS"):
            from onbeat.integrations.django.backend import finish_start_up

            finish_start_up(modules)


def _create_tables(using: str, **_: Any) -> None:
    """Create or update onbeat's tables when `manage.py migrate` has done the store's database."""
    app = project_scheduler()
    if using != app._shared_alias():
        return
    try:
        app.admin.migrate()
    except UpgradeBlocked as error:
        # A deploy often migrates before it stops the old nodes, and an error would end it there.
        log.warning("onbeat's tables are left for the first new node to upgrade: %s", error)


def _flush_in_tests(using: str, **_: Any) -> None:
    """Django sends the signal after each test of a `TransactionTestCase` too."""
    app = project_scheduler()
    app._follow_settings()
    if app._testing and using == (app._alias or DEFAULT_DB_ALIAS):
        drop_schedules(app._store_handle.opened, app._registry.aliases)


def _check_sqlite(**_: Any) -> list[checks.CheckMessage]:
    """A system check that warns of SQLite transactions that a node's writes would break."""
    app = project_scheduler()
    if not (alias := app._shared_alias()) or connections[alias].vendor != "sqlite":
        return []
    mode = connections[alias].settings_dict["OPTIONS"].get("transaction_mode") or ""
    if mode.upper() in ("IMMEDIATE", "EXCLUSIVE"):
        return []
    return [
        checks.Warning(
            "A transaction that reads and then writes fails with 'database is locked' "
            "if a node writes to the same SQLite file in between.",
            hint=f'Add "OPTIONS": {{"transaction_mode": "IMMEDIATE"}} to DATABASES["{alias}"].',
            id="onbeat.W001",
        )
    ]
