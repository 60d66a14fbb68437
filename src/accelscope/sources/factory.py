"""The sources that a config asks for. Each is imported only if it is used."""

from collections.abc import Callable

from accelscope.config.schema import Config
from accelscope.model.selection import DeviceSelection
from accelscope.sources.base import Source
from accelscope.sources.custody import Custody


def source_settings(config: Config) -> dict[str, object]:
    """By name, with the settings whose change makes a reload start the source anew."""
    wanted: dict[str, object] = {}
    if config.demo:
        wanted["demo"] = config.interval, config.devices
    elif config.replay.file:
        wanted["replay"] = config.devices
    elif config.nvml.enabled:
        wanted["nvml"] = config.interval, config.devices, config.nvml
    if config.host.enabled:
        wanted["host"] = config.interval, config.host
    return wanted


def make_source(
    name: str, config: Config, send: Callable[[bytes], None], custody: Custody
) -> Source:
    """`send` takes the StatsD lines of the demo's workloads."""
    selection = DeviceSelection(config.devices.include, config.devices.exclude)
    if name == "demo":
        from accelscope.sources.demo import DemoSource

        return DemoSource(config.interval, selection, send, custody)
    if name == "replay":
        from accelscope.sources.smilog.replay import ReplaySource

        return ReplaySource(config.replay, selection)
    if name == "nvml":
        from accelscope.sources.nvml.source import NvmlSource

        return NvmlSource(config, selection, custody)
    from accelscope.sources.host.source import HostSource

    return HostSource(config)
