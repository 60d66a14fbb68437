"""Keeps sources running, and starts anew those whose settings a reload changes."""

import asyncio
import logging
from collections.abc import Callable

from accelscope.config.schema import Config
from accelscope.model.readings import Sink, WantedExtras
from accelscope.sources.base import Source
from accelscope.sources.custody import Custody
from accelscope.sources.factory import make_source, source_settings

log = logging.getLogger(__name__)

_RESTART_SECONDS = 5.0


class RunningSources:
    def __init__(self, sink: Sink, send: Callable[[bytes], None]) -> None:
        self._sink = sink
        self._send = send
        self._settings: dict[str, object] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.custody = Custody()
        self.by_name: dict[str, Source] = {}

    def prepare(self, config: Config, extras: WantedExtras) -> list[Source]:
        """The sources that are new or changed. Raises ConfigError, with nothing stopped."""
        wanted = source_settings(config, extras)
        changed = (name for name in wanted if wanted[name] != self._settings.get(name))
        return [
            make_source(name, config, extras, self._send, self.custody, self.by_name.get(name))
            for name in changed
        ]

    async def switch(
        self, config: Config, extras: WantedExtras, prepared: list[Source]
    ) -> list[str]:
        """Run them in place of the old ones. Gives the names of those that no longer run."""
        self._settings = source_settings(config, extras)
        gone = [name for name in self._tasks if name not in self._settings]
        await self._stop([*gone, *(each.name for each in prepared if each.name in self._tasks)])
        for source in prepared:
            self.by_name[source.name] = source
            self._tasks[source.name] = asyncio.create_task(self._keep_running(source))
        return gone

    async def close(self) -> None:
        await self._stop(list(self._tasks))

    async def _stop(self, names: list[str]) -> None:
        for name in names:
            self._tasks[name].cancel()
        if names:
            await asyncio.wait([self._tasks[name] for name in names])
        for name in names:
            del self._tasks[name], self.by_name[name]

    async def _keep_running(self, source: Source) -> None:
        while True:
            try:
                await source.run(self._sink)
            except Exception as error:
                log.exception("The %s source failed, and will start again", source.name)
                self._sink.source_status(source.name, f"internal error: {error!r}")
                await asyncio.sleep(_RESTART_SECONDS)
            else:
                return
