"""Tasks of `django.tasks`, so only Django 6 can install this app."""

from django.tasks import task
from ledger.models import Entry

from onbeat import current_run


class Bounced(Exception):
    pass


@task
def echo(*args: int, **kwargs: int):
    return args, kwargs


@task(queue_name="bulk", priority=5)
def note(text):
    Entry.objects.create(text=text)


@task(takes_context=True)
async def anote(context, text):
    await Entry.objects.acreate(text=text)
    return [context.attempt, context.task_result.id, context.task_result.status]


@task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise Bounced(f"attempt {context.attempt}")
    return len(context.task_result.errors)


@task
async def broken(message="gone"):
    raise KeyError(message)


@task
def average():
    return float("nan")


@task
def unstorable():
    return object()


@task
def pay():
    with current_run().transaction():
        return Entry.objects.create(text="paid").pk


@task
def pay_quietly():
    with current_run().transaction():
        Entry.objects.create(text="paid")


@task
def slow():
    current_run().sleep("1h")


@task(backend="immediate")
def elsewhere():
    return current_run().job
