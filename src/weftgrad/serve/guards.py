"""The checks that come before any endpoint: a request's Host, origin, key and size."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from weftgrad.serve.errors import ApiError

LARGEST_BODY = 4 << 20
BODY_SECONDS = 30
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d*)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """ASGI middleware. It adds no CORS headers, so no other site's page can read a reply.

    `hosts` has the names that it answers to besides the loopback's. With None it answers to any.
    """

    def __init__(self, app: ASGIApp, key: str | None, hosts: Collection[str] | None) -> None:
        self._app, self._key, self._hosts = app, key, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["auth"] = self._has_key(headers)
        try:
            self._check_host(headers)
            if not scope["auth"] and scope["path"] != "/health":
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
            # Any page may post a form, but a browser asks first before it sends JSON.
            is_json = headers.get("content-type", "").lower().startswith("application/json")
            if scope["method"] == "POST" and "origin" in headers and not is_json:
                raise ApiError(403, "a request from a web page must be of type application/json")
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        return is_right and scheme.lower() == "bearer"

    def _check_host(self, headers: Headers) -> None:
        """A page can reach a local server by having its own name resolve to it: DNS rebinding."""
        match = _HOST.fullmatch(headers.get("host", "").lower())
        name = match[1] or match[2] if match else ""
        if self._hosts is not None and not is_loopback(name) and name not in self._hosts:
            advice = "To reach it by that name, start it with --allow-host"
            raise ApiError(403, f"this server does not answer to the Host {name!r:.80}. {advice}")


async def read_body(request: Request) -> bytes:
    """Refuses one that is too large as soon as that is known, by its header or as it comes."""
    too_large = ApiError(413, f"a request may have up to {LARGEST_BODY >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the request did not arrive whole within {BODY_SECONDS} s") from None
    return bytes(body)
