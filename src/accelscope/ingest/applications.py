"""The ingest as the daemon sees it."""

from collections.abc import Iterator

from accelscope.config.schema import Config
from accelscope.ingest.intake import Intake
from accelscope.ingest.listener import Listener
from accelscope.ingest.registry import Registry
from accelscope.model.metrics import Family


class Applications:
    def __init__(self, config: Config) -> None:
        self.registry = Registry(config.statsd, config.histograms.application)
        self.intake = Intake(self.registry)
        self.listener = Listener(self.intake)

    def families(self) -> Iterator[Family]:
        yield from self.registry.families()
        yield from self.listener.families()
