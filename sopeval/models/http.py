"""HTTP requests to one endpoint, through the user's proxy and with the certificates that they trust."""

from collections.abc import Mapping
from functools import cached_property
from urllib.request import getproxies

import aiohttp
import httpx2

from sopeval.models.errors import RequestFailed


class NoReply(RequestFailed):
    """The connection failed. `cause` is the first error in the chain."""

    def __init__(self, error: BaseException) -> None:
        while error.__cause__:
            error = error.__cause__
        detail = str(error)
        if isinstance(error, aiohttp.ClientResponseError):  # its text may hold a proxy's password
            detail = f"{error.status} {error.message}"
        super().__init__(None, detail or "the connection failed")
        self.cause = error


class HttpClient:
    """A pool of connections to `base_url`. It never times a request out: its caller does."""

    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        self.headers = dict(headers)
        self._base = base_url.rstrip("/")

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        proxy = _proxy_for(self._base)
        # httpx2's context has the system's store on macOS and Windows, and honours SSL_CERT_FILE.
        is_secure = any(url.lower().startswith("https:") for url in (self._base, proxy or ""))
        # The runner bounds the connections. Servers tend to close an idle one after five seconds.
        pool = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=4, ssl=httpx2.create_ssl_context() if is_secure else True
        )
        return aiohttp.ClientSession(
            connector=pool, headers=self.headers, proxy=proxy, timeout=aiohttp.ClientTimeout()
        )

    async def request(self, method: str, path: str, body: bytes | None = None) -> str:
        """Return the reply's text. Raises NoReply, or RequestFailed for any status but a success."""
        try:
            async with self._session.request(method, f"{self._base}/{path}", data=body) as response:
                text = (await response.read()).decode("utf-8-sig", errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            raise NoReply(error) from None
        if not 200 <= response.status < 300:
            raise RequestFailed(response.status, text, response.headers)
        return text

    async def close(self) -> None:
        if session := vars(self).pop("_session", None):
            await session.close()


def _proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for a URL, or None.

    aiohttp's own `trust_env` would look it up on a thread for each request, and ignores ALL_PROXY.
    """
    if not getproxies():
        return None
    from requests.utils import get_environ_proxies, select_proxy

    proxy: str | None = select_proxy(url, get_environ_proxies(url))
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
