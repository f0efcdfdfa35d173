"""The span of an enqueue and the span of an attempt, and the link from one to the other.

The link is stored with the run, so it holds across processes, retries, failovers and replays. When
a key's run is replaced, the link is to the enqueue that replaced it. An isolated child exports its
own spans before it ends, and waits up to 2 s for that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from opentelemetry import context, trace
from opentelemetry.trace import Link, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from onbeat._core.operations import InsertParams
from onbeat._core.records import Run
from onbeat._policy.run_meta import encode_meta, read_meta
from onbeat._runner.tracing import attributes
from onbeat._runner.tracing.attributes import Attributes
from onbeat._runner.tracing.faults import SuppressFaults

# Not the application's own propagator: this is a stored format, and must carry no baggage.
_W3C = TraceContextTextMapPropagator()


class OpenSpan:
    """A span that has been started. Its methods never raise, and do nothing if the start failed."""

    def __init__(self, start: Callable[[], trace.Span]) -> None:
        self._span: trace.Span = trace.INVALID_SPAN
        with SuppressFaults():
            self._span = start()

    def traceparent(self) -> str | None:
        """The W3C text by which a later span can link to this one."""
        carrier: dict[str, str] = {}
        with SuppressFaults():
            _W3C.inject(carrier, trace.set_span_in_context(self._span))
        return carrier.get("traceparent")

    @contextmanager
    def current(self) -> Iterator[None]:
        """A block in which this is the current span, and so the parent of the application's."""
        # `use_span` would record an exception with its message, which may quote arguments.
        token = None
        if self._span is not trace.INVALID_SPAN:
            with SuppressFaults():
                token = context.attach(trace.set_span_in_context(self._span))
        try:
            yield
        finally:
            if token is not None:
                context.detach(token)

    def end(self, late_attributes: Attributes, error_type: str | None = None) -> None:
        """End the span, as an error if `error_type` is given. A second call does nothing."""
        span, self._span = self._span, trace.INVALID_SPAN
        with SuppressFaults():
            span.set_attributes(late_attributes)
            if error_type:
                span.set_attribute("error.type", error_type)
                span.set_status(StatusCode.ERROR, error_type)
            span.end()


class Spans:
    """Makes onbeat's spans with the application's tracer provider."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("onbeat")

    def enqueue(
        self, inserts: list[InsertParams], store: Callable[[list[InsertParams]], list[str]]
    ) -> list[str]:
        """Call `store` within a span, with runs that refer to that span."""
        span = OpenSpan(lambda: self._start_enqueue([each.run for each in inserts]))
        if traceparent := span.traceparent():
            inserts = [_with_trace(each, traceparent) for each in inserts]
        try:
            with span.current():
                ids = store(inserts)
        except BaseException as error:
            span.end({}, type(error).__name__)
            raise
        span.end({attributes.MESSAGE_ID: ids[0]} if len(ids) == 1 else {})
        return ids

    def attempt(self, run: Run, job: str) -> OpenSpan:
        """Start the span of an attempt, linked to the span that enqueued its run."""
        return OpenSpan(lambda: self._start_attempt(run, job))

    def flush(self) -> None:
        """Have the provider export the spans that it has buffered. This may block."""
        with SuppressFaults():
            # It belongs to the SDK, and not to the API.
            if force_flush := getattr(self._provider, "force_flush", None):
                force_flush()

    def _start_enqueue(self, runs: list[Run]) -> trace.Span:
        known = attributes.of_enqueue(runs)
        return self._tracer.start_span(
            attributes.span_name(known), kind=SpanKind.PRODUCER, attributes=known
        )

    def _start_attempt(self, run: Run, job: str) -> trace.Span:
        known = attributes.of_attempt(run, job)
        carried = _W3C.extract({"traceparent": read_meta(run.meta).trace or ""})
        origin = trace.get_current_span(carried).get_span_context()
        # A trace of its own: a run may come weeks later, or be one of a million from one request.
        return self._tracer.start_span(
            attributes.span_name(known),
            context.Context(),
            SpanKind.CONSUMER,
            known,
            [Link(origin)] if origin.is_valid else [],
        )


def _with_trace(insert: InsertParams, traceparent: str) -> InsertParams:
    meta = replace(read_meta(insert.run.meta), trace=traceparent)
    return replace(insert, run=replace(insert.run, meta=encode_meta(meta)))
