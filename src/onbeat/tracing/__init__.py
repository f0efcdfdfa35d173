"""OpenTelemetry spans, once the application has set a tracer provider. Until then, nothing."""

import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from onbeat.tracing.faults import Contained

if TYPE_CHECKING:
    from onbeat.tracing.spans import Spans


def active() -> "Spans | None":
    """Asked each time, because a provider may be set after the node has started."""
    # An application that has not imported the API cannot have set a provider.
    api = sys.modules.get("opentelemetry.trace")
    # Another thread may be halfway through importing it.
    if api is None or not hasattr(api, "get_tracer_provider"):
        return None
    with Contained():
        provider = api.get_tracer_provider()
        if not isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
            return _spans_of(provider)
    return None


@lru_cache(maxsize=1)
def _spans_of(provider: Any) -> "Spans":
    from onbeat.tracing.spans import Spans

    return Spans(provider)
