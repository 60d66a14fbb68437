"""`accelscope run`."""

import signal
import sys
from typing import Any

import click

from accelscope.cli.logs import set_up_logging
from accelscope.cli.options import RUN_FLAGS, config_options, load_config, use_paths
from accelscope.config.schema import Config
from accelscope.model.errors import ConfigError

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@click.command()
@config_options(RUN_FLAGS)
def run(**given: Any) -> None:
    """Poll this machine and serve its metrics.

    A flag beats the environment (ACCELSCOPE_*), which beats the file.
    """
    for number in _STOP_SIGNALS:  # until the loop takes over, there is nothing to clean up
        signal.signal(number, lambda *_: sys.exit(0))
    config = load_config(given)
    if config.web.listen_address is None:
        raise ConfigError("web.listen_address is empty, so nothing would be served")
    use_paths(config.path)
    set_up_logging(config.log)
    _serve(config)


def _serve(config: Config) -> None:
    import asyncio

    from accelscope.daemon import Daemon

    async def until_stopped() -> None:
        stopping = asyncio.Event()
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        async with Daemon(config).running():
            await stopping.wait()

    asyncio.run(until_stopped())
