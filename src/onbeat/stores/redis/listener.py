"""Wake-ups by pub/sub."""

from onbeat.model.operations import (
    Topic,
)
from onbeat.stores.redis.server import Server


class RedisListener:
    def __init__(self, server: Server, channel: str) -> None:
        self._server = server
        self._pubsub = server.client.pubsub()
        try:
            with server.errors():
                self._pubsub.subscribe(channel)
                # Signals count from the server's confirmation.
                if not self._pubsub.parse_response(block=False, timeout=server.deadline):
                    raise TimeoutError(f"no answer within {server.deadline:.3g} s")
        except BaseException:
            self.close()
            raise

    def wait(self, seconds: float) -> set[Topic]:
        topics: set[Topic] = set()
        with self._server.errors():
            while message := self._pubsub.get_message(timeout=0 if topics else seconds):
                if message["type"] == "message":
                    topics.add(message["data"])
        return topics

    def close(self) -> None:
        self._pubsub.close()
