import pytest

from onbeat.testing.lock_contract import LockContract


@pytest.mark.every_store
class TestEveryProvider(LockContract):
    @pytest.fixture
    def url(self, lock_url):
        return lock_url

    @pytest.mark.slow
    def test_an_extended_lease_outlives_its_first_deadline(self, rig):
        super().test_an_extended_lease_outlives_its_first_deadline(rig)

    @pytest.mark.slow
    @pytest.mark.matrix
    def test_locked_counters_lose_no_increment(self, rig):
        super().test_locked_counters_lose_no_increment(rig)
