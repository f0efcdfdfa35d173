"""What every store must do, as pytest tests. The author of a store subclasses `StoreContract`.

Each module has the tests of one subject, and `rig` has what they share. They use a store only
through `onbeat.stores.protocols`.
"""

from onbeat.testing.store_contract.batches import BatchesContract, StepsContract
from onbeat.testing.store_contract.claims import ClaimsContract
from onbeat.testing.store_contract.firing import FiringContract, ScheduleStateContract
from onbeat.testing.store_contract.history import BrowsingContract, HistoryContract
from onbeat.testing.store_contract.kv import KeyValueContract, SwappingContract
from onbeat.testing.store_contract.limits import (
    DebounceContract,
    ExpiryContract,
    RatesContract,
    UniqueKeysContract,
)
from onbeat.testing.store_contract.nodes import CatalogContract, NodesContract, WakeupsContract
from onbeat.testing.store_contract.partitions import OrderContract, PartitionsContract
from onbeat.testing.store_contract.queue import CancellingContract, QueueContract
from onbeat.testing.store_contract.schedules import SchedulesContract
from onbeat.testing.store_contract.transfer import TransferContract


class StoreContract(
    NodesContract,
    CatalogContract,
    FiringContract,
    ClaimsContract,
    HistoryContract,
    QueueContract,
    SchedulesContract,
    ScheduleStateContract,
    KeyValueContract,
    SwappingContract,
    BrowsingContract,
    CancellingContract,
    WakeupsContract,
    RatesContract,
    PartitionsContract,
    OrderContract,
    ExpiryContract,
    DebounceContract,
    UniqueKeysContract,
    BatchesContract,
    StepsContract,
    TransferContract,
):
    """The tests that a store must pass. Each works in a namespace of its own.

    Subclass it with a `url` fixture:

        class TestMyStore(StoreContract):
            @pytest.fixture
            def url(self) -> str:
                return "mystore://localhost"
    """
