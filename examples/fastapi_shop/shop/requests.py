"""What each request has: an id, and a transaction."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Annotated
from uuid import uuid4

from fastapi import Depends, Request, Response
from sqlalchemy.ext.asyncio import AsyncSession

request_id: ContextVar[str] = ContextVar("request_id", default="none")


async def identify(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
    token = request_id.set(request.headers.get("x-request-id") or uuid4().hex)
    try:
        return await respond(request)
    finally:
        request_id.reset(token)


async def _transaction(request: Request) -> AsyncIterator[AsyncSession]:
    async with AsyncSession(request.app.state.engine) as session, session.begin():
        yield session


# With this scope it commits before the response is sent.
Session = Annotated[AsyncSession, Depends(_transaction, scope="function")]
