"""`accelscope dcgm-exporter`."""

import os

import click

from accelscope.cli.run import serve
from accelscope.model.version import VERSION


class _Unparsed(click.Command):
    """Go's flags are not click's: `-address`, `--k` and `-k=false` are all valid."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args
        return []


@click.command("dcgm-exporter", cls=_Unparsed)
def dcgm_exporter(arguments: list[str]) -> None:
    """Run in dcgm-exporter's place, with its flags and variables."""
    from accelscope.cli.dcgm import flags
    from accelscope.cli.dcgm.invocation import Invocation

    asked = {word.lstrip("-") for word in arguments if word.startswith("-")}
    if asked & {"h", "help"}:
        click.echo(flags.usage())
    elif asked & {"v", "version"}:
        click.echo(f"accelscope, version {VERSION}")
    else:
        invocation = Invocation(arguments, os.environ)
        serve(invocation.config, invocation.notes)
