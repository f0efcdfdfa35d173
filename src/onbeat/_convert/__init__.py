"""`onbeat convert`: reads another scheduler's entries, and writes them as onbeat declarations.

`from_celery`, `from_django_celery_beat` and `from_apscheduler` each fill a `Conversion`, which
`entries` defines and checks against the original's times. `expressions` spells cron fields, and
`source` writes the Python module. A reader imports its library, so import it only when it is used.
Nothing here writes to what it reads.
"""
