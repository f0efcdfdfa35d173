import os
from pathlib import Path

SECRET_KEY = "an example, which signs nothing"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "Europe/Berlin"

INSTALLED_APPS = ["onbeat.integrations.django", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}

TIME_TO_PAY = os.environ.get("TIME_TO_PAY", "30m")
