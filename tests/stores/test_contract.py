import pytest
from sqlalchemy.orm import exc

from onbeat.testing.store_contract import StoreContract


@pytest.mark.every_store
class TestEveryStore(StoreContract):
    @pytest.fixture
    def url(self, any_store_url):
        return any_store_url

    @pytest.fixture(autouse=True)
    def half_imported_orm(self, monkeypatch, url):
        """The first `transaction()` imports the ORM, while other threads go on using the store.

        SQLAlchemy meanwhile fails to work out the type of an empty list, so no statement has one.
        """
        # Its own look for PostgreSQL's tables has one, but that comes before any run.
        if not url.startswith("postgresql"):
            monkeypatch.delattr(exc, "UnmappedClassError")
