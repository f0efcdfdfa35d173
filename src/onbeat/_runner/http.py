"""One attempt of an HTTP job, and the choice of its proxy. Importing this needs httpx."""

import asyncio
import logging
import re
import string
from base64 import b64encode
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from ipaddress import ip_address, ip_network
from ssl import SSLContext
from urllib.parse import quote
from urllib.request import getproxies

import httpx

from onbeat._core.actions import Http, UrlCheck
from onbeat._core.secrets import is_secret
from onbeat._core.time import MINUTE, Clock, format_millis, read_http_date, read_retry_after
from onbeat._runner.context import (
    RunContext,
    attempt_of,
    interruptibly,
    run_variables,
    sharding_context,
)
from onbeat._runner.failures import run_failure
from onbeat._runner.redaction import OutputBuffer, Secrets

_DEFAULT_DEADLINE = MINUTE
_MOST_REDIRECTS = 10
_OUTCOME_UNKNOWN = "outcome unknown, as the server may have acted"
# The characters that the run's headers need not escape.
_UNESCAPED = string.punctuation.replace("%", "")

# An entry of NO_PROXY.
_NO_PROXY_ENTRY = re.compile(r"(?:(?P<scheme>\w+)://)?(?P<host>.*?)(?::(?P<port>[0-9]+))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


# These log URLs and headers. The application's own calls are logged as before.
_LOGGERS = ("httpx", *(f"httpcore.{part}" for part in ("connection", "http11", "proxy", "socks")))
_calling: ContextVar[bool] = ContextVar("onbeat_calling", default=False)
for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(lambda _: not _calling.get())


def call_url(http: Http, run: RunContext, within: UrlCheck | None = None) -> None:
    """Make the job's call, and raise unless it succeeded. The reply goes in the attempt.

    `within` says which URLs the call, and its redirects, may go to.
    """
    attempt = attempt_of(run)
    attempt.output = ""
    call = _Call(http, run, within)
    run.check()
    # Only a coroutine can be cut off at any point. `asyncio.run` would wait for a stuck DNS query.
    loop = asyncio.new_event_loop()
    try:
        problem = loop.run_until_complete(interruptibly(attempt.stop, call.make()))
    except asyncio.CancelledError:
        attempt.stop.reason += f"; {_OUTCOME_UNKNOWN}"
        problem = attempt.stop.reason
    finally:
        attempt.output = call.reply.text()
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
    if problem:
        raise run_failure(problem, call.retry_after)


class _Call:
    """One request with its references filled in, and the redirects that follow from it."""

    def __init__(self, http: Http, run: RunContext, within: UrlCheck | None) -> None:
        self._http = http
        self._within = within
        # A job's timeout takes the place of the default deadline.
        default_deadline = None if attempt_of(run).timed else _DEFAULT_DEADLINE
        self._deadline = http.deadline or default_deadline
        self._secrets = secrets = Secrets()
        self._url = _parsed(secrets.resolve(http.url).strip())
        own = {name: secrets.resolve(value).strip() for name, value in http.headers.items()}
        self._headers = httpx.Headers(_context_headers(http, run))
        self._headers.update({name.encode(): _bytes(value) for name, value in own.items()})
        self._body = None if http.body is None else _bytes(secrets.resolve(http.body))
        self._add_credentials(own)
        self.reply = OutputBuffer(secrets, tail=False)
        self.retry_after = 0

    async def make(self) -> str | None:
        """Make the call, and return what went wrong, if anything.

        httpx's exceptions hold the request, with its secrets, so none escapes.
        """
        _calling.set(True)
        seconds = self._deadline / 1000 if self._deadline else None
        try:
            async with asyncio.timeout(seconds):
                async with httpx.AsyncClient(
                    timeout=None, transport=ProxyTransport(_tls())
                ) as client:
                    return await self._exchange(client)
        except TimeoutError:
            return f"timed out after {format_millis(self._deadline or 0)}; {_OUTCOME_UNKNOWN}"
        except httpx.ConnectError as error:
            return f"could not connect: {self._root_cause(error)}"
        except httpx.LocalProtocolError:
            return "the request is not valid HTTP; check its headers, and their references' values"
        except httpx.TransportError as error:
            return f"the call broke off ({type(error).__name__}); {_OUTCOME_UNKNOWN}"
        except Exception as error:
            return f"the call could not be made ({type(error).__name__}); check its URL and proxy"

    async def _exchange(self, client: httpx.AsyncClient) -> str | None:
        """Send the request and follow its redirects. It returns what went wrong, if anything."""
        http = self._http
        request = client.build_request(
            http.method, self._url, headers=self._headers, content=self._body
        )
        # httpx would read each redirect's body into memory, and pass most headers to any host.
        for _ in range(_MOST_REDIRECTS + 1):
            if self._within and not self._within(str(request.url)):
                return "it leads to a URL that this node's --allow-http does not cover"
            response = await client.send(request, stream=True)
            try:
                following = self._redirect_of(response) if http.redirects else None
                if not following:
                    return await self._read(response)
            finally:
                await response.aclose()
            request = following
            if not _is_same_site(self._url, request.url):
                if self._body and request.method == http.method:
                    return "a redirect would send its body to another host; give that URL itself"
                for name in http.headers:
                    if name.lower() not in ("content-type", "host"):
                        request.headers.pop(name, None)
        return f"it was redirected more than {_MOST_REDIRECTS} times"

    def _redirect_of(self, response: httpx.Response) -> httpx.Request | None:
        """The request that follows a redirect, or None if there is none that is safe to send.

        As browsers do, httpx would turn a POST into a GET, which succeeds and does nothing.
        """
        method, request = response.request.method, response.next_request
        # A 303 says that the request was served, and where to see the outcome.
        if not request or request.method == method or response.status_code == 303:
            return request
        # A 302 may mean that too, or a move, or a page to log in on.
        if response.status_code == 302:
            return None
        return httpx.Request(method, request.url, headers=request.headers, content=self._body)

    async def _read(self, response: httpx.Response) -> str | None:
        """Keep the start of the reply, and return why it is a failure, if it is one."""
        code = response.status_code
        status = f"HTTP {code} {httpx.codes.get_reason_phrase(code)}".strip()
        self.reply.add(f"{status}\n".encode())
        # A little compressed data can fill any amount of memory.
        compressed = response.headers.get("Content-Encoding", "identity") != "identity"
        if compressed:
            self.reply.add(b"[onbeat: a compressed reply is not kept]")
        async for chunk in response.aiter_raw():
            if not compressed:
                self.reply.add(chunk)
        if self._http.accepts(code):
            return None
        if wait := _retry_after(response.headers):
            self.retry_after = wait
            return f"{status}; no retry for {format_millis(wait)}, because of its Retry-After"
        if not response.next_request:
            return status
        if self._redirect_of(response):
            return f"{status}; set redirects to follow it"
        return (
            f"{status}, which does not say whether the {response.request.method} was served; "
            "give the URL that it leads to, or add 302 to accept"
        )

    def _add_credentials(self, headers: dict[str, str]) -> None:
        """Treat the request's credentials as secrets, even literal ones: a server may echo them."""
        url, secrets = self._url, self._secrets
        if url.userinfo:
            secrets.add(url.password or url.username)
            secrets.add(b64encode(_bytes(f"{url.username}:{url.password}")).decode())
        if self._http.url.startswith("${") and self._http.url.endswith("}"):
            secrets.add(url.raw_path.decode())
        for text in (str(url), (self._body or b"").decode(errors="surrogateescape")):
            secrets.add_found_in(text)
        for name, value in (*headers.items(), *url.params.multi_items()):
            secrets.add_found_in(value)
            if is_secret(name, value):
                secrets.add(value)
                secrets.add(value.rpartition(" ")[2])

    def _root_cause(self, error: BaseException) -> str:
        """The message of the innermost cause, which is the one that says why, without secrets."""
        while cause := error.__cause__ or error.__context__:
            error = cause
        message = _bytes(str(error) or type(error).__name__)
        return self._secrets.scrub(message).decode(errors="replace")


def _parsed(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise run_failure("its URL is not a valid http or https one, once its references are filled in")


def _context_headers(http: Http, run: RunContext) -> dict[str, str]:
    headers = {"User-Agent": "onbeat", "Accept-Encoding": "identity", "Idempotency-Key": run.id}
    for name, value in run_variables(run).items():
        headers[f"Onbeat-{name.replace('_', '-').title()}"] = quote(value, safe=_UNESCAPED)
    if http.sharding_context:
        headers["shardingContext"] = sharding_context(run)
    return headers


def _retry_after(headers: httpx.Headers) -> int:
    """The milliseconds that a Retry-After header asks for, or 0.

    A date counts from the server's own, so that its clock need not be right.
    """
    now = read_http_date(headers.get("Date", "")) or Clock().wall()
    return read_retry_after(headers.get("Retry-After", ""), now) or 0


def _is_same_site(first: httpx.URL, later: httpx.URL) -> bool:
    return first.netloc == later.netloc and later.scheme in (first.scheme, "https")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@cache
def _tls() -> SSLContext:
    """The TLS settings, cached because reading the certificates costs more than most calls."""
    return httpx.create_ssl_context()


class ProxyTransport(httpx.AsyncBaseTransport):
    """Sends each request through the proxy that the node's variables choose.

    It chooses for each request, because a redirect may lead to another host.
    """

    def __init__(self, tls: SSLContext) -> None:
        self._tls = tls
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        proxy = proxy_for(request.url)
        if proxy not in self._transports:
            self._transports[proxy] = httpx.AsyncHTTPTransport(verify=self._tls, proxy=proxy)
        return await self._transports[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


def proxy_for(url: httpx.URL) -> str | None:
    """The proxy for a URL, or None for a direct connection.

    httpx's own reading of NO_PROXY ignores an IPv4 network, and fails on an IPv6 one.
    """
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    exempt = proxies.get("no", "").lower().replace(",", " ").split()
    if not proxy or any(_covers(entry, url) for entry in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY applies to a URL."""
    # First, because the end of an IPv6 address reads like a port.
    with suppress(ValueError):
        return _is_in_network(url.host, entry)
    parts = _NO_PROXY_ENTRY.fullmatch(entry)
    if not parts or parts["scheme"] not in (None, "all", url.scheme):
        return False
    if parts["port"] and int(parts["port"]) != (url.port or _DEFAULT_PORTS.get(url.scheme)):
        return False
    with suppress(ValueError):
        return _is_in_network(url.host, parts["host"])
    domain = parts["host"].lstrip("*")
    if domain.startswith("."):
        return url.host.endswith(domain)
    return parts["host"] == "*" or f".{url.host}".endswith(f".{domain}")


def _is_in_network(host: str, text: str) -> bool:
    """Whether `host` is an address in the network `text`. A host's name is not looked up.

    It raises `ValueError` if `text` is no address or network.
    """
    network = ip_network(text.strip("[]"), strict=False)
    with suppress(ValueError):
        return ip_address(host) in network
    return False
