"""The finding about an Alembic that shares the store's schema."""

import pytest
from alembic import command

from onbeat import Admin
from tests.integrations.test_alembic import Project, migrate, on_sql

pytestmark = pytest.mark.slow


@on_sql
def test_an_alembic_without_plugins_is_reported(store_url, sql_server, tmp_path, monkeypatch):
    url = sql_server.create_database() if sql_server else store_url

    def warns(installed):
        monkeypatch.setattr("onbeat.admin.doctor._alembic_version", lambda: installed)
        with Admin(url) as admin:
            return "alembic-drops" in [each.code for each in admin.doctor()]

    migrate(url)
    assert not warns("1.17.2")
    command.ensure_version(Project(tmp_path / "project", url).config())
    assert warns("1.17.2")
    assert warns("1.9.4")
    assert not warns("1.18.0")
    assert not warns(None)
