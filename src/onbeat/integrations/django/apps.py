"""When Django starts, the scheduler is built and the jobs are found, but no node starts."""

import logging
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from onbeat._core.errors import UpgradeBlocked
from onbeat.integrations.django.scheduler import project_scheduler
from onbeat.integrations.django.settings import APP_NAME

log = logging.getLogger("onbeat")


class OnbeatConfig(AppConfig):
    """The app's configuration, which imports the `jobs.py` of each installed app."""

    name = APP_NAME
    label = "onbeat"

    def ready(self) -> None:
        project_scheduler()
        checks.register(_check_sqlite)
        post_migrate.connect(_create_tables, sender=self)
        autodiscover_modules("jobs")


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
