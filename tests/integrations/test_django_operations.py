"""`CreateTables` in the migration of a project that does not even install onbeat's app."""

import pytest
import sqlalchemy as sa

from onbeat.stores.protocols import FORMAT
from tests.integrations.test_alembic import layout, migrate
from tests.stores.test_migrations import run_script

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

ENGINES = {"sqlite": "sqlite3", "postgresql": "postgresql", "mysql": "mysql"}
MIGRATION = f"""
from django.db import migrations
from onbeat.integrations.django.operations import CreateTables

class Migration(migrations.Migration):
    operations = [CreateTables(store_format={FORMAT})]
"""


@pytest.mark.parametrize("store_url", list(ENGINES), indirect=True)
def test_a_migration_and_its_sql_make_the_same_tables_as_onbeat(sql_server, tmp_path, launch):
    expected, migrated, scripted = (
        sql_server.create_database() if sql_server else f"sqlite:///{tmp_path}/{number}.db"
        for number in range(3)
    )
    url = sa.make_url(migrated)
    database = {
        "ENGINE": f"django.db.backends.{ENGINES[url.drivername]}",
        "NAME": url.database,
        "HOST": url.host or "",
        "PORT": url.port or "",
        "USER": url.username or "",
        "PASSWORD": url.password or "",
    }
    (tmp_path / "settings.py").write_text(
        "import pymysql; pymysql.install_as_MySQLdb()\n"
        f"INSTALLED_APPS = ['shop']\nDATABASES = {{'default': {database!r}}}\n"
    )
    (folder := tmp_path / "shop/migrations").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "0001_onbeat.py").write_text(MIGRATION)

    def manage(*words):
        return launch("-m", "django", *words, DJANGO_SETTINGS_MODULE="settings").finished()

    migrate(expected)
    run_script(scripted, manage("sqlmigrate", "shop", "0001"))
    assert layout(scripted) == layout(expected)
    manage("migrate")
    assert "Unapplying shop.0001_onbeat... OK" in manage("migrate", "shop", "zero")
    found, recorded = layout(migrated)
    del found["django_migrations"]
    assert (found, recorded) == layout(expected)
