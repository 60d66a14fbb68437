"""Binds the two datagram sockets."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accelscope.config.values import Address
from accelscope.model.errors import ListenError

log = logging.getLogger(__name__)

RECEIVE_BUFFER_BYTES = 4 << 20


@contextmanager
def _explained(address: object, key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ListenError(f"cannot listen on {address} ({key}): {cause}") from None


@contextmanager
def udp(address: Address) -> Iterator[socket.socket]:
    both = not address.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as bound:
        if both:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        with _explained(address, "statsd.listen_udp"):
            bound.bind(address)
        log.info("Taking StatsD on udp://%s", Address(*bound.getsockname()[:2]))
        if not has_large_buffer(bound):
            log.info("To lose fewer datagrams: sysctl net.core.rmem_max=%d", RECEIVE_BUFFER_BYTES)
        yield bound


def has_large_buffer(bound: socket.socket) -> bool:
    return bound.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= RECEIVE_BUFFER_BYTES


@contextmanager
def unixgram(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as bound:
        with _explained(path, "statsd.listen_unixgram"):
            if _is_abandoned(path):
                path.unlink()
            if not path.parent.exists():
                raise FileNotFoundError(f"the folder {path.parent} does not exist")
            bound.bind(str(path))
            path.chmod(0o666)  # as open as a port on loopback; its folder can restrict it
        log.info("Taking StatsD on unix://%s", path)
        try:
            yield bound
        finally:
            with suppress(OSError):
                path.unlink()


def _is_abandoned(path: Path) -> bool:
    """Whether it is a socket that a killed agent left behind."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError) and path.is_socket()
    return False
