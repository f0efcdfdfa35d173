from onbeat.integrations.gunicorn import post_worker_init  # noqa: F401
