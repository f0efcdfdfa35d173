import os
from pathlib import Path

SECRET_KEY = "an example; give a real site a secret of its own"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "Europe/Berlin"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "onbeat.integrations.django",
    "shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
LOGIN_URL = "/login"
LOGIN_REDIRECT_URL = "onbeat:console"

TASKS = {"default": {"BACKEND": "onbeat.integrations.django.Backend", "OPTIONS": {"RETRIES": 3}}}
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}

TIME_TO_PAY = os.environ.get("TIME_TO_PAY", "30m")
