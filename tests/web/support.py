"""A console on a loopback port, its clients, and a shop for it to show."""

import re
import ssl
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import httpx

from onbeat import current_run
from onbeat.web import Console

TOKEN = "operator-0123456789abcdef"
VIEWER_TOKEN = "viewer-0123456789abcdef"
METRICS_TOKEN = "metrics-0123456789abcdef"
API = "/api/v1"
BROWSER = {"Accept": "text/html"}

# Unused, but each client would otherwise load the system's certificates.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Switchboard:
    """Lets tests share one server, which takes a fifth of a second to stop."""

    application = None
    url = None

    async def __call__(self, scope, receive, send):
        await self.application(scope, receive, send)

    def close(self):
        self.application = None


class Client(httpx.Client):
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, verify=_TLS, trust_env=False, timeout=30)

    def read(self, path, **query):
        return done(self.get(f"{API}/{path}", params=query or None))

    def items(self, path, **query):
        return self.read(path, **query)["items"]

    def pages(self, path, **query):
        found = [self.read(path, **query)]
        while after := found[-1]["next"]:
            found.append(self.read(path, after=after, **query))
        return found

    def write(self, path, body=None, method="POST", **query):
        return done(self.request(method, f"{API}/{path}", json=body, params=query or None))

    def head_only(self, method, path, headers):
        """The status of a request whose body is never sent."""
        with closing(HTTPConnection(self.base_url.host, self.base_url.port, timeout=30)) as link:
            link.request(method, path, headers={**self.headers, **headers})
            with link.getresponse() as response:
                return response.status

    def log_in(self, token, **fields):
        """As the pages' script does, it sends the CSRF token from then on."""
        session = done(self.post("/login", json={"token": token, **fields}))
        self.headers["X-CSRF-Token"] = session["csrf"]
        return session

    def audit(self, **query):
        """The oldest first."""
        changes = reversed(self.items("changes", **query))
        return [(each["action"], each["target"], each["detail"]) for each in changes]


def token_file(output):
    """The file that the output names as holding a generated token, if it names one."""
    found = re.search(r"the token in the file (\S+)", output)
    return found and Path(found[1])


class Web(ExitStack):
    def __init__(self, switchboard):
        super().__init__()
        self._switchboard = switchboard
        self.url = switchboard.url

    def console(self, source, **options):
        """Serve a new one, in the place of any other."""
        tokens = {"token": TOKEN, "viewer_token": VIEWER_TOKEN, "metrics_token": METRICS_TOKEN}
        console = Console(source, **tokens | options)
        self.callback(console.close)
        self.serve(console)
        return console

    def serve(self, application):
        self._switchboard.application = application

    def client(self, token=None, prefix=""):
        return self.enter_context(Client(self.url + prefix, token))


class Shop:
    """One node under the fake clock. `charge` fails while `is_declining`."""

    def __init__(self, cluster):
        self.cluster, self.admin, self.advance = cluster, cluster.admin, cluster.advance
        self.is_declining = True
        self.charged = []
        app = cluster.app(node_name="a", node_timeout="1m", labels={"zone": "north"})
        app.every("1m", name="report", group="mail", description="Sales")(cluster.handler())
        app.every("1m", name="sync", shards=2)(cluster.handler())
        app.every("1d", name="export")(cluster.handler("1h"))

        @app.task()
        def charge(order: int, card: str = "") -> str:
            if self.is_declining:
                raise ValueError(f"declined {card}")
            self.charged.append((order, current_run().key))
            return f"receipt for {card}"

        self.app, self.charge = app, charge
        self.node = cluster.start(app)

    def failures(self, count):
        ids = [self.admin.enqueue("charge", f"[{order}]") for order in range(count)]
        self.advance("2s")
        return ids


def done(response):
    __tracebackhide__ = True
    assert response.status_code == 200, response.text
    return response.json()


def refused(response, status):
    """The message."""
    __tracebackhide__ = True
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error", "details"}
    return response.json()["error"]


def routes_of(console, *, with_head=False):
    """Each method and path that it answers. A mounted application has the method "*".

    Whatever answers GET answers HEAD too, which is left out unless it is asked for.
    """
    return sorted(
        (method, route.path)
        for route in console._app.routes
        for method in getattr(route, "methods", "*")
        if with_head or method != "HEAD"
    )
