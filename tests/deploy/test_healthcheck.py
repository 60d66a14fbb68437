"""The image's health check, outside the image."""

import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from tests.deploy.rig.programs import DEPLOY
from tests.deploy.rig.web_config import web_config
from tests.support.commands import running


def check(address):
    return subprocess.run(
        [sys.executable, "-I", "-S", DEPLOY / "container" / "healthcheck.py"],
        env={"ACCELSCOPE_WEB_LISTEN_ADDRESS": address},
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.fixture(scope="module")
def port():
    with running("--demo") as agent:
        yield urlsplit(agent.url).port


@pytest.mark.parametrize("host", ["", "127.0.0.1", "localhost"])
def test_a_running_agent_is_healthy(port, host):
    assert check(f"{host}:{port}").returncode == 0


def test_an_agent_behind_tls_and_a_password_is_healthy(tmp_path):
    for name, text in web_config(tmp_path).items():
        (tmp_path / name).write_text(text)
    with running("--demo", f"--web.config.file={tmp_path}/web.yml") as agent:
        assert agent.url.startswith("https:")
        assert check(f":{urlsplit(agent.url).port}").returncode == 0


def test_a_closed_port_is_unhealthy_and_the_reason_is_given():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        done = check(f":{bound.getsockname()[1]}")
    assert done.returncode == 1
    assert "Connection refused" in done.stderr


def test_an_error_status_is_unhealthy():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            done = check(f":{server.server_port}")
        finally:
            server.shutdown()
    assert done.returncode == 1
    assert " 501 " in done.stderr
