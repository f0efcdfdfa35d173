"""The console's pages. They only read: their script writes through the REST API."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

router = APIRouter(include_in_schema=False)


def error_page(request: Request, status: int, message: str) -> Response:
    return PlainTextResponse(message, status)
