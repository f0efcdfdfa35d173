"""Modules, lifespans and carried variables on the project's `app`."""

from unittest import TestCase

from django.db import transaction
from ledger.models import Entry
from ledger.tasks import app, read_tenant, tenant


@app.lifespan
def plain():
    yield {"plain": Entry.objects.create(text="opened").text}
    Entry.objects.create(text="closed")


@app.lifespan
async def awaited():
    yield {"async": await Entry.objects.acount()}
    await Entry.objects.acreate(text="async closed")


class Application(TestCase):
    def test_a_run_has_the_tenant_and_what_the_orm_gave_the_lifespans(self):
        tenant.set("acme")
        with transaction.atomic():
            undone = read_tenant.enqueue()
            transaction.set_rollback(True)
        with app:
            result = read_tenant.enqueue().result("30s")
        assert result == ["acme", {"plain": "opened", "async": 1}, 1]
        assert undone.status() is None
        texts = Entry.objects.order_by("id").values_list("text", flat=True)
        assert list(texts) == ["opened", "async closed", "closed"]
