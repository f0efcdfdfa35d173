"""Nothing imports this at start-up."""

from django.tasks import task


@task
def forgotten():
    pass
