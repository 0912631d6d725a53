"""Decides who may use the private routes, which give out stacks, incidents and bundles."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from fastapi import HTTPException, Request

_ASK_FOR_TOKEN = {"WWW-Authenticate": "Bearer"}


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    is_on_loopback: bool = True
    own_names: Collection[str] = ()
    """Host names besides `localhost` under which the operator reaches this sidecar, in lower case."""

    def refusal(self, request: Request) -> HTTPException | None:
        if self.token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self.token.encode()):
                return None
            detail = "Send the sidecar's STALLSCOPE_TOKEN as `Authorization: Bearer TOKEN`."
            return HTTPException(401, detail, _ASK_FOR_TOKEN)
        if not self.is_on_loopback:
            detail = "This sidecar listens beyond loopback and has no token. Restart it with STALLSCOPE_TOKEN set."
            return HTTPException(401, detail, _ASK_FOR_TOKEN)
        # A web site can point its own name at 127.0.0.1, and its scripts then reach us from the operator's browser.
        if not self._is_own(request.headers.get("Host", "localhost")):
            detail = "This sidecar has no token, so it answers only as localhost or as the host in STALLSCOPE_PAGE_URL."
            return HTTPException(403, detail)
        return None

    async def require(self, request: Request) -> None:
        if refusal := self.refusal(request):
            raise refusal

    def _is_own(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            return name in self.own_names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name.lower().removesuffix(".") in ("localhost", *self.own_names)
