"""Checks passwords against bcrypt hashes, so that wrong ones cannot hold up right ones.

A password that was right once needs no second check. The others are checked one at a time, off the
loop. Client addresses take turns, and of one address's the newest goes first, so a scraper waits
neither for another host's attempts nor for a backlog from its own.
"""

import asyncio
import hmac
import os
from collections import deque
from typing import NamedTuple

_MAX_WAITING = 8  # of one address
_MAX_KNOWN = 1024
_BCRYPT_BYTES = 72  # it ignores the rest


class _Attempt(NamedTuple):
    password: bytes
    hashed: bytes
    verdict: "asyncio.Future[bool | None]"


class Passwords:
    def __init__(self) -> None:
        self._secret = os.urandom(32)
        self._right: set[bytes] = set()
        self._waiting: dict[str | None, deque[_Attempt]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def check(
        self, users: dict[bytes, bytes], user: bytes, password: bytes, address: str | None
    ) -> bool | None:
        """None if the address has sent too many to check."""
        password = password[:_BCRYPT_BYTES]
        hashed = users.get(user) or next(iter(users.values()))  # an unknown user takes as long
        token = hmac.digest(self._secret, hashed + password, "sha256")
        if user in users and token in self._right:
            return True
        queue = self._waiting.setdefault(address, deque())
        if len(queue) >= _MAX_WAITING:
            _decide(queue.popleft(), None)
        queue.append(_Attempt(password, hashed, asyncio.get_running_loop().create_future()))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        verdict = await queue[-1].verdict
        if verdict and user in users:
            if len(self._right) >= _MAX_KNOWN:
                self._right.clear()
            self._right.add(token)
            return True
        return None if verdict is None else False

    async def _work(self) -> None:
        from bcrypt import checkpw

        while self._waiting:
            address = next(iter(self._waiting))
            queue = self._waiting[address]
            attempt = queue.pop()
            _decide(attempt, await asyncio.to_thread(checkpw, attempt.password, attempt.hashed))
            del self._waiting[address]
            if queue:
                self._waiting[address] = queue  # to the back


def _decide(attempt: _Attempt, verdict: bool | None) -> None:
    if not attempt.verdict.done():  # its request may have been cancelled
        attempt.verdict.set_result(verdict)
