"""A fetch and a function for its items, together as one handler."""

from collections.abc import Callable
from typing import Any

from onbeat.context import current_run
from onbeat.handlers.dataflow_calls import check_takes_items, fetcher
from onbeat.handlers.dataflow_flow import Flow
from onbeat.handlers.dataflow_settings import FlowSettings
from onbeat.handlers.dataflow_workers import CoroutineWorkers, ThreadWorkers
from onbeat.handlers.function import Handler, body_of, pool_of


def dataflow_handler(
    function: Callable[..., Any], job: str, *, fetch: Callable[..., Any], settings: FlowSettings
) -> Handler:
    pools = (
        pool_of(body_of(fetch, f"job {job!r}'s fetch=")),
        pool_of(body_of(function, f"job {job!r}")),
    )
    check_takes_items(function, job, settings.batch)
    call_fetch = fetcher(fetch, job)

    def on_threads() -> None:
        flow = Flow(current_run(), settings)
        if flow.begin():
            ThreadWorkers(flow, call_fetch, function).run()
            flow.conclude()

    async def on_the_loop() -> None:
        flow = Flow(current_run(), settings)
        if flow.begin():
            await CoroutineWorkers(flow, call_fetch, function, *pools).run()
            flow.conclude()

    # A coroutine's connections belong to one loop, so it must not get a new one for each call.
    if "coroutines" in pools:
        return Handler(on_the_loop, "coroutines", function=function)
    return Handler(on_threads, "threads", function=function)
