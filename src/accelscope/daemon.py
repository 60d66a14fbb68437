"""Wires the sources, the store and the listener together on one event loop."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from accelscope.config.schema import Config
from accelscope.config.values import Address
from accelscope.control import server as control
from accelscope.model import agent_metrics
from accelscope.model.metrics import Family
from accelscope.model.readings import TICK_SECONDS
from accelscope.sources.base import Source
from accelscope.sources.custody import Custody
from accelscope.sources.factory import make_sources
from accelscope.store.store import Store

if TYPE_CHECKING:
    from accelscope.ingest.applications import Applications

log = logging.getLogger(__name__)

# In the first moments a scrape waits for the first readings, rather than show a host with no GPU.
_SCRAPE_GRACE_SECONDS = 1.0
_RESTART_SECONDS = 5.0


class Daemon:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._started_at = time.monotonic()
        self.store = Store(config.histograms)
        self.address: Address | None = None
        self._custody = Custody()
        self._applications: Applications | None = None
        if config.demo or config.statsd.listen_udp or config.statsd.listen_unixgram:
            from accelscope.ingest import applications

            self._applications = applications.Applications(config)

    def families(self) -> tuple[Family, ...]:
        own = self.store.families()
        return own if self._applications is None else (*own, *self._applications.families())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self._config.web.listen_address is not None:
                await self._listen(stack, self._config.web.listen_address)
            if self._applications is not None:
                stack.enter_context(self._applications.listener.listening(self._config.statsd))
            if self._config.control.directory is not None:
                await stack.enter_async_context(
                    control.serving(self._config.control.directory, self._custody)
                )
            sources = make_sources(self._config, self._take_datagram, self._custody)
            self._started_at = time.monotonic()
            for source in sources:
                self.store.expect_source(source.name)
            tasks = [asyncio.create_task(self._keep_running(source)) for source in sources]
            tasks.append(asyncio.create_task(self._keep_house()))
            if self.address is not None:
                log.info("Serving http://%s/metrics", self.address)
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    @property
    def grace_left_seconds(self) -> float:
        return max(0.0, self._started_at + _SCRAPE_GRACE_SECONDS - time.monotonic())

    async def first_poll(self, within_seconds: float) -> None:
        """Wait until each source has reported, or until that long after the start."""
        while not self.store.settled and time.monotonic() < self._started_at + within_seconds:
            await asyncio.sleep(0.01)

    async def _listen(self, stack: AsyncExitStack, address: Address) -> None:
        # Imported here: aiohttp is a third of the start-up time, and a snapshot does not need it.
        from accelscope.export.process import ProcessFamilies
        from accelscope.export.renderer import Renderer
        from accelscope.web import server
        from accelscope.web.routes import Routes

        listener: socket.socket = stack.enter_context(server.bind(address))
        self.address = Address(*listener.getsockname()[:2])
        process_families = ProcessFamilies()

        def families() -> Iterator[Family]:
            yield from self.families()
            yield from process_families()

        def count_drop(reason: str, amount: int = 1) -> None:
            self.store.increase(agent_metrics.CONNECTIONS_DROPPED, (reason,), amount)

        for reason in ("limit", "timeout"):
            count_drop(reason, 0)
        routes = Routes(
            Renderer(families, self._config.interval),
            self.store.snapshot,
            partial(self.first_poll, _SCRAPE_GRACE_SECONDS),
        )
        await stack.enter_async_context(
            server.serving(listener, routes, self._config.web, count_drop)
        )

    def _take_datagram(self, datagram: bytes) -> None:
        if self._applications is not None:
            self._applications.intake.take(datagram)

    async def _keep_running(self, source: Source) -> None:
        while True:
            try:
                await source.run(self.store)
            except Exception as error:
                log.exception("The %s source failed, and will start again", source.name)
                self.store.source_status(source.name, f"internal error: {error!r}")
                await asyncio.sleep(_RESTART_SECONDS)
            else:
                return

    async def _keep_house(self) -> None:
        while True:
            # Half a tick after the sources, so that all devices of a tick are binned together.
            await asyncio.sleep(TICK_SECONDS - (time.monotonic() + TICK_SECONDS / 2) % TICK_SECONDS)
            self.store.tick()
            if self._applications is not None:
                self._applications.registry.tick()
