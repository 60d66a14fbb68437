"""`accelscope doctor`."""

import json
import platform
from dataclasses import asdict
from typing import Any

import click

from accelscope.cli.doctor_view import lines
from accelscope.cli.logs import always_warn_of_unused_entries, set_up_logging
from accelscope.cli.options import (
    SOURCE_FLAGS,
    config_options,
    duration_option,
    load_config,
    use_paths,
)
from accelscope.cli.terminal import printable
from accelscope.config.load import without_listeners
from accelscope.config.schema import Config
from accelscope.model.diagnosis import Diagnosis
from accelscope.model.version import VERSION


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for a bug report.")
@click.option(
    "--timeout", metavar="DURATION", default="25s", help="How long to wait. [default: 25s]"
)
@config_options(SOURCE_FLAGS)
def doctor(as_json: bool, timeout: str, **given: Any) -> None:
    """Show each signal's value, or why it is missing and what to do.

    Exits 1 if a source or a device does not answer. Run it as the agent's user.
    """
    seconds = duration_option("--timeout", timeout, "1s", "1h")
    config = load_config(given, {"log.level": "error"})  # the output itself gives the reasons
    use_paths(config.path)
    set_up_logging(config.log)
    always_warn_of_unused_entries()
    found = _examine(without_listeners(config), seconds)
    versions = {
        "accelscope": VERSION,
        "python": platform.python_version(),
        "kernel": platform.release(),
    }
    if as_json:
        click.echo(json.dumps({"versions": versions, **asdict(found)}, indent=2))
    else:
        click.echo(", ".join(f"{name} {version}" for name, version in versions.items()))
        click.echo("\n".join(map(printable, lines(found))))
    if not found.is_healthy:
        click.get_current_context().exit(1)


def _examine(config: Config, seconds: float) -> Diagnosis:
    import asyncio

    from accelscope.daemon import Daemon

    async def once() -> Diagnosis:
        daemon = Daemon(config)
        async with daemon.running():
            await daemon.first_poll(seconds)
            return daemon.store.diagnosis()

    return asyncio.run(once())
