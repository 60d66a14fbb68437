"""Runs other people's programs, and shows their output when they fail."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.needs import ROOT, program

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "accelscope"


def attempt(name, *args, timeout=120, **options):
    command = [program(name), *map(str, args)]
    options = options if "input" in options else {"stdin": subprocess.DEVNULL, **options}
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def output(name, *args, **options):
    done = attempt(name, *args, **options)
    assert done.returncode == 0, f"{done.args}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


@contextmanager
def server(folder, name, *args):
    """Runs in `folder`. Yields a function that fails, with the log, once the server has ended."""
    log_path = folder / f"{name}.log"
    with log_path.open("w") as log:
        command = [program(name), *map(str, args)]
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

    def assert_running():
        assert process.poll() is None, log_path.read_text(errors="replace")[-4000:]

    try:
        yield assert_running
    finally:
        process.kill()
        process.wait()


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in servers]
