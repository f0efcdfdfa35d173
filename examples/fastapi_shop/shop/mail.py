"""Sends mail through an HTTP service."""

import httpx

from onbeat import Jobs, current_run
from shop.requests import request_id

jobs = Jobs(prefix="mail.")


@jobs.task(retries=5, backoff="1m")
async def send(to: str, text: str) -> None:
    run = current_run()
    http: httpx.AsyncClient = run.resources["http"]
    # The run's id is the same in every attempt, so the service can drop a repeat.
    headers = {"idempotency-key": run.id, "x-request-id": request_id.get()}
    url = run.resources["mail_url"]
    response = await http.post(url, json={"to": to, "text": text}, headers=headers)
    response.raise_for_status()
