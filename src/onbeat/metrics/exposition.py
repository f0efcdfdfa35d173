"""The answer to a scrape of the console's `/metrics`. It loads prometheus-client only on use."""

from importlib.util import find_spec

from onbeat._core.errors import missing_extra
from onbeat.admin import Admin


def exposition(admin: Admin, accept: str | None) -> tuple[bytes, str]:
    """Return the body and the content type of the answer to a scrape with this Accept header.

    The figures come from the store, so every process gives the same.
    """
    require_client()
    from onbeat.metrics.prometheus import OnbeatCollector

    return OnbeatCollector([admin]).encoded(accept)


def require_client() -> None:
    """Raise `ConfigError` unless prometheus-client is installed."""
    if not find_spec("prometheus_client"):
        raise missing_extra("metrics need prometheus-client", "metrics")
