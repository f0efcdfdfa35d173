"""The console's two permissions. Django makes permissions only for a model."""

from typing import Any

from django.db import models

VIEW_PERMISSION = "onbeat.view_console"
OPERATE_PERMISSION = "onbeat.operate_console"


class _NoRows(models.Manager[Any]):
    def get_queryset(self) -> models.QuerySet[Any]:
        # `dumpdata` reads every model, even one without a table.
        return super().get_queryset().none()


class Console(models.Model):
    """Has no table, and so needs no migration."""

    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ()
        permissions = (
            ("view_console", "Can view jobs and runs"),
            ("operate_console", "Can view and operate jobs and runs, and see their data"),
        )
