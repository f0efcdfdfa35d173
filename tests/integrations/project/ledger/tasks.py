from contextvars import ContextVar

from ledger.models import Entry
from onbeat import Jobs, current_run
from onbeat.integrations.django import app

tenant = ContextVar("tenant", default=None)
books = Jobs(prefix="books.")


@books.task(name="tenant")
def read_tenant() -> list:
    return [tenant.get(), dict(current_run().resources), Entry.objects.count()]


app.include(books)
