import errno
import http.client
import resource
import socket
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from tests.support.commands import http_get, running
from tests.support.waiting import wait_for


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def open_one(agent, sent=b""):
            address = urlsplit(agent.url)
            connection = socket.create_connection((address.hostname, address.port), timeout=20)
            stack.enter_context(connection).sendall(sent)
            return connection

        yield open_one


def is_closed(connection):
    connection.setblocking(False)
    try:
        return connection.recv(1) == b""
    except OSError as error:
        return error.errno != errno.EAGAIN


def dropped(agent, reason):
    return agent.scrape().get("web_connections_dropped_total", reason=reason)


def test_a_scrape_is_answered_while_200_idle_and_slow_connections_stay_open(connect):
    with running("--demo") as agent:
        idle = [connect(agent) for _ in range(90)]
        half_sent = [connect(agent, b"GET /metrics HTTP/1.1\r\nHost: x\r\nAcc") for _ in range(90)]
        for _ in range(20):  # these never read their answers
            connect(agent, b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 100)
        assert len(agent.scrape().all("device_up")) == 8
        assert not any(map(is_closed, idle + half_sent))


def test_at_the_cap_the_oldest_idle_connection_goes(connect):
    with running("--demo", env={"ACCELSCOPE_WEB_MAX_CONNECTIONS": "10"}) as agent:
        connections = [connect(agent) for _ in range(15)]
        wait_for(lambda: all(map(is_closed, connections[:5])))
        assert not any(map(is_closed, connections[5:]))
        assert wait_for(lambda: dropped(agent, "limit")) >= 5


def test_a_scraper_that_keeps_its_connection_outlasts_older_idle_ones(connect):
    with running("--demo", env={"ACCELSCOPE_WEB_MAX_CONNECTIONS": "4"}) as agent:
        address = urlsplit(agent.url)
        with closing(http.client.HTTPConnection(address.hostname, address.port)) as scraper:
            scraper.connect()
            scraper.auto_open = False
            for _ in range(12):
                connect(agent)
                scraper.request("GET", "/-/healthy")
                assert scraper.getresponse().read() == b"OK\n"


def test_a_request_that_trickles_in_is_cut_off_at_the_timeout(connect):
    with running("--demo", env={"ACCELSCOPE_WEB_CONNECTION_TIMEOUT": "1s"}) as agent:
        silent, trickling = connect(agent), connect(agent, b"GET /metrics HTTP/1.1\r\nX: ")

        def cut_off():
            try:
                trickling.send(b"a")
            except ConnectionError:
                return True
            return False

        wait_for(cut_off)
        assert is_closed(silent)
        wait_for(lambda: dropped(agent, "timeout") == 2)


def test_connections_cannot_use_up_the_file_descriptors(connect):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))

    with running("--demo", preexec_fn=limit) as agent:
        for _ in range(300):
            connect(agent)
        assert agent.scrape().get("source_up", source="host") == 1
        assert "Too many open files" not in agent.log


def test_malformed_requests_get_an_error_and_leave_the_log_alone(connect):
    with running("--demo") as agent:
        agent.scrape()
        before = agent.log
        for junk in (
            b"\x16\x03\x01\x02\x00\r\n\r\n",
            b"GET /" + b"a" * 20_000 + b" HTTP/1.1\r\n\r\n",
        ):
            assert b" 400 " in connect(agent, junk).recv(100)
        assert http_get(f"{agent.url}/-/healthy")[1] == b"OK\n"
        assert agent.log == before
