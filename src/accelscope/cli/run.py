"""`accelscope run`."""

import logging
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click

from accelscope.cli.logs import set_up_logging
from accelscope.cli.options import RUN_FLAGS, config_options, load_config, use_paths
from accelscope.config.schema import Config
from accelscope.model.errors import ConfigError

log = logging.getLogger(__name__)


@click.command()
@config_options(RUN_FLAGS)
def run(**given: Any) -> None:
    """Poll this machine and serve its metrics.

    A flag beats the environment (ACCELSCOPE_*), which beats the file. SIGHUP reloads the files.
    """
    serve(partial(load_config, given))


def serve(read_config: Callable[[], Config], notes: Sequence[str] = ()) -> None:
    """`notes` are logged as warnings, once the config has said how."""
    # Until the loop takes these over, there is nothing to clean up or to reload.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = read_config()
    if config.web.listen_address is None:
        raise ConfigError("web.listen_address is empty, so nothing would be served")
    use_paths(config.path)
    set_up_logging(config.log)
    for note in notes:
        log.warning("%s", note)

    import asyncio

    from accelscope.cli.service import Service

    asyncio.run(Service(config, read_config).run())
