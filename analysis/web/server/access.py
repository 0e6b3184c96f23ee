"""Decides who may use the server: only a request with the token or its cookie, sent to a name of this machine."""

import ipaddress
import re
import secrets
import socket

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..resources.site import template

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", re.ASCII)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class AccessCheck:
    """Middleware around every route. `host` is the name or address that the server listens on."""

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token = app, token
        self._public = host.lower() not in _LOOPBACK_NAMES
        self._names = {*_LOOPBACK_NAMES, host.lower(), *[socket.gethostname().lower()] * self._public}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        host = _HOST_HEADER.fullmatch(request.headers.get("host", "").lower())
        known_host = host is not None and self._is_known(host[1] or host[2])
        # Browsers share cookies between ports, and each port may be another server. A tunnel may change the port.
        cookie = f"rollbook-{host[3] if host else ''}"
        in_address = known_host and self._is_token(request.query_params.get("token", "").strip())

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if in_address:
                    headers.append("Set-Cookie", f"{cookie}={self._token}; Path=/; HttpOnly; SameSite=Lax")
            await send(message)

        allowed = in_address or (known_host and self._is_token(request.cookies.get(cookie, "")))
        reasons = {"known_host": known_host, "wrong_token": "token" in request.query_params}
        app = self._app if allowed else HTMLResponse(template("refused.html").render(reasons), 403)
        await app(scope, receive, send_with_headers)

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self._token.encode())

    def _is_known(self, name: str) -> bool:
        """Another site can point a name of its own at this machine, but it cannot pose as a numeric address."""
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._names
        return self._public or name in self._names
