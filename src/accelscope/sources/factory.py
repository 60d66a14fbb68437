"""The sources that a config asks for. Each is imported only if it is used."""

from collections.abc import Callable

from accelscope.config.schema import Config
from accelscope.model.selection import DeviceSelection
from accelscope.sources.base import Source
from accelscope.sources.custody import Custody


def make_sources(config: Config, send: Callable[[bytes], None], custody: Custody) -> list[Source]:
    """`send` takes the StatsD lines of the demo's workloads."""
    selection = DeviceSelection(config.devices.include, config.devices.exclude)
    sources: list[Source] = []
    if config.demo:
        from accelscope.sources.demo import DemoSource

        sources.append(DemoSource(config.interval, selection, send, custody))
    elif config.replay.file:
        from accelscope.sources.smilog.replay import ReplaySource

        sources.append(ReplaySource(config.replay, selection))
    elif config.nvml.enabled:
        from accelscope.sources.nvml.source import NvmlSource

        sources.append(NvmlSource(config, selection, custody))
    if config.host.enabled:
        from accelscope.sources.host.source import HostSource

        sources.append(HostSource(config))
    return sources
