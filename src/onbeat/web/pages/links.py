"""Addresses that stay under the console's prefix, and in the visitor's namespace."""

from urllib.parse import quote, urlencode

from fastapi import Request


class Links:
    def __init__(self, request: Request) -> None:
        root_path: str = request.scope.get("root_path", "")
        self.root = quote(root_path.rstrip("/"))
        self._query = dict(request.query_params)
        self.namespace = self._query.get("namespace") or None

    def to(self, path: str, /, **query: object) -> str:
        """Names go in the query, because browsers and proxies rewrite a path with `/` or `..`."""
        return f"{self.root}{path}{_query_text({'namespace': self.namespace} | query)}"

    def here(self, **changes: object) -> str:
        """This page, with those parts of its query changed. None removes one."""
        return _query_text(self._query | changes) or "?"

    def job(self, name: str) -> str:
        return self.to("/job", name=name)

    def run(self, run_id: str) -> str:
        return self.to("/run", id=run_id)

    def api(self, path: str, /, **query: object) -> str:
        return self.to(f"/api/v1/{path}", **query)

    def static(self, name: str) -> str:
        return f"{self.root}/static/{name}"


def _query_text(query: dict[str, object]) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"?{urlencode(given)}" if given else ""
