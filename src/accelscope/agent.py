"""The agent inside another program: the daemon on a background thread."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeVar

from accelscope.config.load import ConfigSource, from_source, load, without_listeners
from accelscope.config.schema import Config
from accelscope.daemon import Daemon
from accelscope.model.metrics import Family
from accelscope.model.snapshot import Snapshot

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

T = TypeVar("T")

# Longer than the NVML source waits for the driver, so that its verdict is in the first snapshot.
_FIRST_POLL_SECONDS = 25.0
_ONLY_IF_SET = {"web.listen_address": None, "control.directory": None, "path.kmsg": None}


class Agent:
    """Polls this machine in the background, from `start` to `stop` or within a `with` block.

    `config` is a mapping shaped like config.yaml, or the path of such a file. The agent listens
    only on addresses that it sets. It installs no signal handler and changes no process-wide
    setting, and its methods are safe from any thread.
    """

    def __init__(self, config: ConfigSource | Config = None) -> None:
        self._config = (
            config  # the commands pass one that is already loaded
            if isinstance(config, Config)
            else load(from_source(_ONLY_IF_SET), from_source(config))
        )
        self._lock = threading.Lock()
        self._run: _Run | None = None

    def start(self) -> None:
        """Begin polling. Raises ConfigError for a bad replay log, and OSError for a port in use."""
        with self._lock:
            if self._run is not None:
                raise RuntimeError("the agent is already running")
            self._run = _Run(Daemon(self._config))

    def stop(self) -> None:
        """End polling and release the driver. Does nothing if the agent is not running."""
        if self._current() is None:
            return
        with self._lock:
            run, self._run = self._run, None
            if run is not None:
                run.stop()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def snapshot(self) -> Snapshot:
        """The newest readings. Just after the start, this waits for the first ones."""
        run = self._current()
        if run is not None:
            run.polled.wait()
        result = self._ask(lambda daemon: daemon.store.snapshot())
        if result is None:
            raise RuntimeError("the agent is not running: use `with Agent() as agent:`")
        return result

    @property
    def url(self) -> str | None:
        """Where the agent listens, such as `http://127.0.0.1:10090`, or None if it does not."""
        run = self._current()
        return f"http://{run.daemon.address}" if run and run.daemon.address else None

    @cached_property
    def collector(self) -> "Collector":
        """For a prometheus_client registry. It gives no metrics while the agent is stopped."""
        from accelscope.export.client_families import FamilyCollector

        return FamilyCollector(self._families)

    def _families(self) -> tuple[Family, ...]:
        if (run := self._current()) is not None:
            run.polled.wait(run.daemon.grace_left_seconds)
        return self._ask(Daemon.families) or ()

    def _current(self) -> "_Run | None":
        """A forked process inherits the object, but not its thread."""
        run = self._run
        return run if run is not None and run.pid == os.getpid() else None

    def _ask(self, question: Callable[[Daemon], T]) -> T | None:
        if self._current() is None:
            return None
        with self._lock:  # so that the loop cannot stop with the question unanswered
            return None if self._run is None else self._run.ask(question)


class _Run:
    """One thread, with the loop that owns the daemon."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.pid = os.getpid()
        self.polled = threading.Event()
        self._stopping = asyncio.Event()
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._main(started)), name="accelscope", daemon=True
        )
        self._thread.start()
        self._loop = started.result()

    def ask(self, question: Callable[[Daemon], T]) -> T:
        async def answer() -> T:
            return question(self.daemon)

        return asyncio.run_coroutine_threadsafe(answer(), self._loop).result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _main(self, started: "Future[asyncio.AbstractEventLoop]") -> None:
        try:
            async with self.daemon.running():
                started.set_result(asyncio.get_running_loop())
                first_poll = asyncio.create_task(self.daemon.first_poll(_FIRST_POLL_SECONDS))
                first_poll.add_done_callback(lambda _: self.polled.set())
                await self._stopping.wait()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)


def snapshot(config: ConfigSource = None) -> Snapshot:
    """One reading of this machine. For more than one, an `Agent` is far cheaper.

    `config` is as for `Agent`, except that nothing listens.
    """
    with Agent(without_listeners(load(from_source(_ONLY_IF_SET), from_source(config)))) as agent:
        return agent.snapshot()
