"""An HTTP server whose connections are capped in number and in time."""

import asyncio
import logging
import os
import resource
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from accelscope.config.schema import Web
from accelscope.config.values import Address
from accelscope.model.errors import ListenError

log = logging.getLogger(__name__)

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_BACKLOG = 1024
_ACCEPT_BATCH = 16  # accepted in one turn of the loop, before any can be counted
_SPARE_DESCRIPTORS = 128
_SHUTDOWN_SECONDS = 0.2


def bind(address: Address) -> socket.socket:
    try:
        if not address.host and socket.has_dualstack_ipv6():
            return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family)
    except OSError as error:
        number = error.errno or 0
        cause = os.strerror(number) if number > 0 else "unknown host name"
        raise ListenError(
            f"cannot listen on {address}: {cause}; choose another with --web.listen-address"
        ) from None


@dataclass(slots=True)
class _Connection:
    transport: asyncio.Transport
    deadline: asyncio.TimerHandle
    busy: bool = False


class _CappedServer(web.Server):
    def __init__(self, handler: Handler, settings: Web, on_drop: Callable[[str], None]) -> None:
        # aiohttp logs a traceback for each malformed request, which anyone could fill the log with.
        quiet = logging.Logger(__name__, logging.CRITICAL)
        super().__init__(self._handle, access_log=None, logger=quiet, auto_decompress=False)
        self._route = handler
        self._timeout_seconds = settings.connection_timeout
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = min(settings.max_connections, max(8, descriptors - _SPARE_DESCRIPTORS))
        self._on_drop = on_drop
        self._open: OrderedDict[web.RequestHandler, _Connection] = OrderedDict()  # stalest first

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._open) >= self._limit:
            idle = (each for each, connection in self._open.items() if not connection.busy)
            self._drop(next(idle, next(iter(self._open))), "limit")
        self._open[handler] = _Connection(transport, self._deadline(handler))

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        if connection := self._open.pop(handler, None):
            connection.deadline.cancel()

    def abort_all(self) -> None:
        for connection in self._open.values():
            connection.transport.abort()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = self._open.get(request.protocol)
        if connection is None:
            raise web.HTTPServiceUnavailable
        self._open.move_to_end(request.protocol)
        connection.deadline.cancel()
        connection.deadline, connection.busy = self._deadline(request.protocol), True
        try:
            return await self._route(request)
        except web.HTTPException:
            raise
        except Exception:
            log.exception("A request failed")
            raise web.HTTPInternalServerError from None
        finally:
            connection.busy = False

    def _deadline(self, handler: web.RequestHandler) -> asyncio.TimerHandle:
        return self._loop.call_later(self._timeout_seconds, self._drop, handler, "timeout")

    def _drop(self, handler: web.RequestHandler, reason: str) -> None:
        connection = self._open.pop(handler)
        connection.deadline.cancel()
        connection.transport.abort()  # close() would wait for a client that does not read
        self._on_drop(reason)


@asynccontextmanager
async def serving(
    listener: socket.socket, handler: Handler, settings: Web, on_drop: Callable[[str], None]
) -> AsyncIterator[None]:
    capped = _CappedServer(handler, settings, on_drop)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(capped, sock=listener, backlog=_ACCEPT_BATCH)
    listener.listen(_BACKLOG)  # asyncio takes one number for the batch and the kernel's queue
    try:
        yield
    finally:
        server.close()
        capped.abort_all()
        await capped.shutdown(_SHUTDOWN_SECONDS)
