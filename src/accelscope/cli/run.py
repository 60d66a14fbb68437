"""`accelscope run`."""

import signal
import sys
from functools import partial
from typing import Any

import click

from accelscope.cli.logs import set_up_logging
from accelscope.cli.options import RUN_FLAGS, config_options, load_config, use_paths
from accelscope.model.errors import ConfigError


@click.command()
@config_options(RUN_FLAGS)
def run(**given: Any) -> None:
    """Poll this machine and serve its metrics.

    A flag beats the environment (ACCELSCOPE_*), which beats the file. SIGHUP reloads the files.
    """
    # Until the loop takes these over, there is nothing to clean up or to reload.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = load_config(given)
    if config.web.listen_address is None:
        raise ConfigError("web.listen_address is empty, so nothing would be served")
    use_paths(config.path)
    set_up_logging(config.log)

    import asyncio

    from accelscope.cli.service import Service

    asyncio.run(Service(config, partial(load_config, given)).run())
