"""Files on a web server. fsspec's client holds a whole reply in memory, and cannot tell slow from stalled."""

import asyncio
import atexit
import os
import re
from collections.abc import Generator, Mapping
from concurrent.futures import wait
from functools import cache
from typing import Any
from urllib.parse import quote, unquote
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from tdma_scale.shards.read.failures import MISTAKEN, Failure, WrongSize, of_status
from tdma_scale.shards.read.location import split_url
from tdma_scale.shards.read.remote.waiting import Watch, event_loop

REDIRECTS = 10
PIECE_BYTES = 1 << 20
_LEGAL = "!$%&'()*+,/:;=?@[]"
_CHECK_PROXY = "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY."


class WebFolder:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        parts = split_url(url)
        self._folder = str(URL(f"{parts.scheme}://{parts.server}{parts.path}")).rstrip("/")
        # A signature covers the query as it was written, so nothing in it is encoded again.
        self._query = f"?{quote(parts.query, _LEGAL)}" if parts.query else ""
        self._options = dict(options)
        self._headers = dict(self._options.pop("headers", {}))
        if parts.credentials:
            user, _, password = parts.credentials.partition(":")
            self._headers["Authorization"] = aiohttp.encode_basic_auth(unquote(user), unquote(password))
        self.serves_ranges = True
        self.limits_requests = False

    def pieces(
        self, path: str, start: int, end: int, size: int | None, watch: Watch
    ) -> Generator[bytes, None, None]:
        url = URL(f"{self._folder}/{quote(path)}{self._query}", encoded=True)
        whole = start == 0 and end >= (size or 2)  # Asking for one byte is how ranges are tried.
        part = {} if whole else {"Range": f"bytes={start}-{end - 1}"}
        reply = watch.run(self._get(url, self._own_headers(watch), part))
        try:
            if reply.status == 429 or "RateLimit" in reply.headers:
                self.limits_requests = True
            if reply.status == 416:
                raise WrongSize(_file_size(reply, start, end) or start)
            if reply.status not in (200, 206):
                raise self._refusal(reply.status, reply.headers)
            if part:
                self.serves_ranges = reply.status == 206
            if size is not None and (found := _file_size(reply, start, end)) not in (None, size):
                raise WrongSize(found or 0)
            position = start if reply.status == 206 else 0
            while position < end and (piece := watch.run(reply.content.read(PIECE_BYTES))):
                watch.received(len(piece))
                yield piece[max(start - position, 0) : end - position]
                position += len(piece)
        finally:
            event_loop().call_soon_threadsafe(reply.close)

    def _own_headers(self, watch: Watch) -> dict[str, str]:
        return self._headers

    def _refusal(self, status: int, headers: Mapping[str, str]) -> Failure:
        if status == 407:
            return Failure("the proxy refused: HTTP 407", _CHECK_PROXY)
        failure = of_status(status)
        told = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        if status == 429:
            failure.cause = "HTTP 429, the server's limit on requests is spent"
            told = told or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        failure.wait = int(told[1]) if told else None
        return failure

    async def _get(self, url: URL, own: dict[str, str], part: dict[str, str]) -> aiohttp.ClientResponse:
        """Follow redirects here, since each host may have a proxy of its own. Only the first gets `own`."""
        origin = url.origin()
        for _ in range(REDIRECTS):
            headers = {"Accept-Encoding": "identity"} | part | (own if url.origin() == origin else {})
            reply = await _request(url, headers, self._options)
            if reply.status not in (301, 302, 303, 307, 308) or "Location" not in reply.headers:
                return reply
            reply.release()
            url = url.join(URL(quote(reply.headers["Location"], _LEGAL + "#"), encoded=True))
            if (origin.scheme, url.scheme, url.host) == ("http", "https", origin.host):
                origin = url.origin()
        raise Failure("redirected without end", MISTAKEN)


async def _request(url: URL, headers: dict[str, str], options: dict[str, Any]) -> aiohttp.ClientResponse:
    options = {"proxy": _proxy(url)} | options
    try:
        return await _session(os.getpid()).get(url, headers=headers, allow_redirects=False, **options)
    except aiohttp.ClientConnectorCertificateError:
        remedy = "If your organisation signs its own, name its certificate in SSL_CERT_FILE."
        raise Failure("the server's certificate is not trusted", remedy) from None
    except aiohttp.ClientHttpProxyError as error:
        cause = f"the proxy refused: HTTP {error.status}"
        raise Failure(cause, _CHECK_PROXY if error.status < 500 else None) from None
    except aiohttp.ClientResponseError:
        raise Failure("the reply is not HTTP") from None
    except aiohttp.ClientConnectorError:
        raise Failure(f"the {'proxy' if options['proxy'] else 'server'} cannot be reached") from None


def _proxy(url: URL) -> str | None:
    """aiohttp's `trust_env` passes over ALL_PROXY, a proxy behind TLS, and a port in NO_PROXY."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.host_port_subcomponent or "") or proxy_bypass(url.host or ""):
        return None
    if proxy.startswith("socks"):
        raise Failure("SOCKS proxies are not supported", _CHECK_PROXY)
    return proxy if "://" in proxy else f"http://{proxy}"


def _file_size(reply: aiohttp.ClientResponse, start: int, end: int) -> int | None:
    if "Content-Range" in reply.headers:
        total = reply.headers["Content-Range"].rpartition("/")[2]
        return int(total) if total.isdigit() else None
    length = None if "Content-Encoding" in reply.headers else reply.content_length
    if reply.status == 206 and length is not None and length < end - start:
        return start + length
    return length if reply.status == 200 else None


@cache
def _session(process: int) -> aiohttp.ClientSession:
    """Made on the event loop. It has no time limits, since `Watch` keeps them."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), read_bufsize=PIECE_BYTES
    )
    loop = asyncio.get_running_loop()
    atexit.register(lambda: wait([asyncio.run_coroutine_threadsafe(session.close(), loop)], 1))
    return session
