"""The daemon as a service: stops on SIGTERM, reloads on SIGHUP, and keeps systemd informed."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from accelscope.cli.logs import set_up_logging
from accelscope.cli.systemd import Systemd
from accelscope.config.schema import Config
from accelscope.daemon import Daemon
from accelscope.model import agent_metrics
from accelscope.model.errors import ConfigError

log = logging.getLogger(__name__)


class Service:
    def __init__(self, config: Config, read_config: Callable[[], Config]) -> None:
        self._daemon = Daemon(config)
        self._read_config = read_config
        self._systemd = Systemd()
        self._stopping, self._hung_up = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self._hung_up.set)
        async with self._daemon.running(), asyncio.TaskGroup() as group:
            self._announce(None)
            tasks = [
                group.create_task(self._systemd.feed_watchdog()),
                group.create_task(self._reload_when_asked()),
            ]
            await self._stopping.wait()
            self._systemd.stopping()
            for task in tasks:
                task.cancel()

    async def _reload_when_asked(self) -> None:
        while True:
            await self._hung_up.wait()
            self._hung_up.clear()
            self._systemd.reloading()
            try:
                config = await asyncio.to_thread(self._read_config)
                await self._daemon.reload(config)
            except ConfigError as error:
                log.error("The config was not reloaded, and the old one stays: %s", error)
                self._announce(error)
            else:
                set_up_logging(config.log)
                log.info("The config was reloaded")
                self._announce(None)

    def _announce(self, failure: ConfigError | None) -> None:
        store, status = self._daemon.store, f"Serving {self._daemon.url}/metrics"
        store.set_gauge(agent_metrics.CONFIG_RELOADED, float(failure is None))
        if failure is None:
            store.set_gauge(agent_metrics.CONFIG_LOADED_AT, time.time())
        self._systemd.ready(
            status if failure is None else f"{status}. The reload failed: {failure}"
        )
