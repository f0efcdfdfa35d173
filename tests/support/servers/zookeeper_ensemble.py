from contextlib import suppress

from tests.support.servers.base import HOST
from tests.support.servers.group import ELECTION_SECONDS, ServerGroup, addresses_of
from tests.support.servers.zookeeper import ZookeeperServer
from tests.support.waiting import wait_for


class EnsembleMember(ZookeeperServer):
    _main_class = "org.apache.zookeeper.server.quorum.QuorumPeerMain"

    def __init__(self, members: list["EnsembleMember"]) -> None:
        """`members` must list the whole ensemble by the time that this one starts."""
        super().__init__()
        self._members = members
        self.peer_address = f"{HOST}:{self._another_port()}:{self._another_port()}"

    def mode(self) -> str | None:
        """`leader` or `follower`; empty during an election, and None if it does not answer."""
        with suppress(OSError):
            if answer := self.ask("srvr"):
                return answer.partition("Mode: ")[2].partition("\n")[0]
        return None

    def _configuration(self) -> dict[str, object]:
        peers = {f"server.{n}": each.peer_address for n, each in enumerate(self._members, 1)}
        return super()._configuration() | {"initLimit": 200, "syncLimit": 100} | peers

    def _initialise(self) -> None:
        super()._initialise()
        (self.folder / "data").mkdir()
        self._write("data/myid", str(self._members.index(self) + 1))

    def _answers(self) -> bool:
        return self.mode() is not None


class ZookeeperEnsemble(ServerGroup):
    """Three servers."""

    @property
    def url(self) -> str:
        return f"zookeeper://{addresses_of(self.members)}"

    def leader(self) -> EnsembleMember:
        """Waits for one to be elected."""
        return wait_for(
            lambda: next((each for each in self.members if each.mode() == "leader"), None),
            "a leader",
            ELECTION_SECONDS,
        )

    def _start(self) -> None:
        self.members: list[EnsembleMember] = []
        self.members += [self._own(EnsembleMember(self.members)) for _ in range(3)]
        for member in self.members:
            member.start()
        wait_for(lambda: all(each.mode() for each in self.members), "a quorum", ELECTION_SECONDS)
