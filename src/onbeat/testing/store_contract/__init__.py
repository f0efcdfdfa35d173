"""What every store must do, as pytest tests.

class TestMyStore(StoreContract):
    @pytest.fixture
    def url(self) -> str:
        return "mystore://localhost"
"""

from onbeat.testing.store_contract.browsing import BrowsingContract
from onbeat.testing.store_contract.cancelling import CancellingContract
from onbeat.testing.store_contract.catalog import CatalogContract
from onbeat.testing.store_contract.claims import ClaimsContract
from onbeat.testing.store_contract.firing import FiringContract
from onbeat.testing.store_contract.history import HistoryContract
from onbeat.testing.store_contract.memos import MemosContract
from onbeat.testing.store_contract.nodes import NodesContract
from onbeat.testing.store_contract.notes import NotesContract
from onbeat.testing.store_contract.queue import QueueContract
from onbeat.testing.store_contract.schedules import SchedulesContract
from onbeat.testing.store_contract.swapping import SwappingContract
from onbeat.testing.store_contract.wakeups import WakeupsContract


class StoreContract(
    NodesContract,
    CatalogContract,
    FiringContract,
    ClaimsContract,
    HistoryContract,
    QueueContract,
    SchedulesContract,
    MemosContract,
    NotesContract,
    SwappingContract,
    BrowsingContract,
    CancellingContract,
    WakeupsContract,
):
    """Subclass it with a `url` fixture. Each test works in a namespace of its own."""
