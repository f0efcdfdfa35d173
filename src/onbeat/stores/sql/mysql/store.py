"""The store on MySQL and MariaDB, where nodes poll."""

from onbeat.model.operations import Topic
from onbeat.stores.sql.portable import PortableStore
from onbeat.stores.sql.sessions import Session


class MysqlStore(PortableStore):
    def listen(self) -> None:
        return None

    def _signal(self, session: Session, topic: Topic) -> None:
        """There is no NOTIFY, and a counter's row would stay locked until each caller commits."""
