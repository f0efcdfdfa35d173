"""Wake-ups by pub/sub."""

from onbeat.model.operations import Topic
from onbeat.stores.redis.server import Server


class RedisListener:
    def __init__(self, server: Server, channel: str) -> None:
        self._server = server
        # A channel has its namespace's braces, so it leads to the same primary.
        self._key = channel.encode()
        self._primary = server.primary(self._key)
        self._pubsub = self._primary.pubsub()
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
        if self._server.primary(self._key) is not self._primary:
            # The old one may be frozen, and would then seem only to have no news.
            raise self._server.url.failure("another server is the primary now")
        topics: set[Topic] = set()
        with self._server.errors():
            while message := self._pubsub.get_message(timeout=0 if topics else seconds):
                if message["type"] == "message":
                    topics.add(message["data"])
        return topics

    def close(self) -> None:
        self._pubsub.close()
