"""Tells systemd how the service stands (sd_notify(3)). Without its socket, nothing is sent."""

import asyncio
import logging
import os
import socket
import time

log = logging.getLogger(__name__)


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment, so that the driver's process does not inherit them.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        is_ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watchdog_seconds = (
            int(microseconds) / 1e6 if is_ours and microseconds.isdecimal() else 0
        )

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={status}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """Shows that the event loop runs. A hung driver is no reason to restart the agent."""
        while self._watchdog_seconds:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        message = "\n".join(line.replace("\n", " ") for line in lines).encode(errors="replace")
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(0.1)
                sender.sendto(message, self._address)
        except OSError as error:
            log.warning("Cannot notify systemd: %s", error)
