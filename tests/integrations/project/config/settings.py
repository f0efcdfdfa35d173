"""Each test gives its own settings, as JSON."""

import json
import os

import pymysql

pymysql.install_as_MySQLdb()

SECRET_KEY = "for tests"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["onbeat.integrations.django", "ledger"]
globals().update(json.loads(os.environ["PROJECT_SETTINGS"]))
