"""Who may ask: applies the web config file, and follows changes to it and to its certificates."""

import asyncio
import base64
import logging
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from aiohttp import hdrs, web

from accelscope.model.errors import ConfigError
from accelscope.web import access_file, tls
from accelscope.web.access_file import Access
from accelscope.web.passwords import Passwords

log = logging.getLogger(__name__)

# A kubelet can show no certificate, and has no password.
PROBES = ("/-/healthy", "/-/ready", "/health")

_FOLLOW_SECONDS = 2.0

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Policy(NamedTuple):
    path: Path | None = None
    access: Access = Access()
    context: ssl.SSLContext | None = None


def load_policy(file: str | Path | None, known: Policy | None = None) -> Policy:
    """Reads files. Raises ConfigError."""
    if file is None:
        return Policy()
    access = access_file.read(Path(file))
    if known is not None and access == known.access:
        return known
    try:
        return Policy(Path(file), access, tls.make_context(access.tls) if access.tls else None)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


class Gate:
    def __init__(self, policy: Policy, routes: Handler, on_refusal: Callable[[str], None]) -> None:
        self.policy = policy
        self.problem: str | None = None
        """Why the files as they are now are not in force."""
        self._routes = routes
        self._on_refusal = on_refusal
        self._passwords = Passwords()

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        access = self.policy.access
        try:
            if request.path not in PROBES:
                self._check_certificate(request, access)
                await self._check_password(request, access)
            response = await self._routes(request)
        except web.HTTPException as refusal:
            refusal.headers.update(access.headers)
            raise
        response.headers.update(access.headers)
        return response

    async def follow_files(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if (before := self.policy).path is None:
                continue
            try:
                found = await asyncio.to_thread(load_policy, before.path, before)
                # A file that is read while an editor writes it can be empty, and valid.
                if lost := before.access.protections - found.access.protections:
                    raise ConfigError(f"turning off {', '.join(sorted(lost))} takes a SIGHUP")
            except ConfigError as error:
                if str(error) != self.problem:
                    log.warning("The web config in force stays: %s", error)
                self.problem = str(error)
                continue
            self.problem = None
            if self.policy is before and found is not before:
                log.info("The web config, or a certificate that it names, has changed")
                self.policy = found

    def _check_certificate(self, request: web.BaseRequest, access: Access) -> None:
        if access.tls is None:
            return
        certificate = request.get_extra_info("peercert")
        allowed = access.tls.allowed_sans
        if (
            not request.secure  # opened before TLS was turned on
            or (access.tls.requires_client_cert and not certificate)
            or (allowed and tls.alternative_names(certificate).isdisjoint(allowed))
        ):
            self._on_refusal("certificate")
            refusal = web.HTTPForbidden(text="This needs TLS with an allowed client certificate\n")
            refusal.force_close()
            raise refusal

    async def _check_password(self, request: web.BaseRequest, access: Access) -> None:
        if not access.users:
            return
        given = _credentials(request.headers.get(hdrs.AUTHORIZATION, ""))
        if not (given and await self._passwords.check(access.users, *given, request.remote)):
            self._on_refusal("password")
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="accelscope"'})


def _credentials(header: str) -> tuple[bytes, bytes] | None:
    scheme, _, encoded = header.partition(" ")
    try:
        user, colon, password = base64.b64decode(encoded).partition(b":")
    except ValueError:
        return None
    return (user, password) if scheme.lower() == "basic" and colon else None
