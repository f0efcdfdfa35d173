"""The pages that need no visitor: login, and errors."""

from fastapi import APIRouter, Request, Response

from onbeat.web.access import Visitor
from onbeat.web.pages.rendering import render

router = APIRouter()

_TITLES = {
    400: "That request is not valid",
    401: "Sign in first",
    403: "That is not allowed",
    404: "Not found",
    422: "That request is not valid",
    429: "Too many attempts",
    503: "The store is not answering",
}


@router.get("/login")
def login(request: Request) -> Response:
    return render(request, "login.html")


def error_page(request: Request, status: int, message: str) -> Response:
    title = _TITLES.get(status, "Something went wrong")
    visitor: Visitor | None = getattr(request.state, "visitor", None)
    who = {"visitor": visitor, "namespace": visitor.admin.namespace} if visitor else {}
    return render(request, "error.html", status, title=title, message=message, **who)
