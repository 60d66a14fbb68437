"""Checks passwords against bcrypt hashes, so that wrong ones cannot hold up right ones.

A password that was right once needs no second check from the same address. From another it does,
or a quick answer would let anyone guess at a speed that bcrypt does not limit. Checks run one at a
time, off the loop, and addresses take turns. One address has its newest and its oldest checked in
turn, so that a scraper waits neither behind a backlog nor for ever among a steady stream.
"""

import asyncio
import hmac
import itertools
import os
from collections import deque
from contextlib import suppress
from typing import NamedTuple

_MAX_KNOWN = 1024
_BCRYPT_BYTES = 72  # it ignores the rest


class _Attempt(NamedTuple):
    password: bytes
    hashed: bytes
    verdict: "asyncio.Future[bool]"


class _Queue(deque[_Attempt]):
    def __init__(self) -> None:
        self.takers = itertools.cycle((self.pop, self.popleft))


class Passwords:
    def __init__(self) -> None:
        self._secret = os.urandom(32)
        self._right: set[tuple[str | None, bytes]] = set()
        self._waiting: dict[str | None, _Queue] = {}  # at most one attempt for each connection
        self._worker: asyncio.Task[None] | None = None

    async def check(
        self, users: dict[bytes, bytes], user: bytes, password: bytes, address: str | None
    ) -> bool:
        password = password[:_BCRYPT_BYTES]
        hashed = users.get(user) or next(iter(users.values()))  # an unknown user takes as long
        token = address, hmac.digest(self._secret, hashed + password, "sha256")
        if user in users and token in self._right:
            return True
        if not (await self._hash(password, hashed, address) and user in users):
            return False
        if len(self._right) >= _MAX_KNOWN:
            self._right.clear()
        self._right.add(token)
        return True

    async def _hash(self, password: bytes, hashed: bytes, address: str | None) -> bool:
        attempt = _Attempt(password, hashed, asyncio.get_running_loop().create_future())
        queue = self._waiting.setdefault(address, _Queue())
        queue.append(attempt)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await attempt.verdict
        except asyncio.CancelledError:  # its connection has closed
            with suppress(ValueError):
                queue.remove(attempt)
            if not queue and self._waiting.get(address) is queue:
                del self._waiting[address]
            raise

    async def _work(self) -> None:
        from bcrypt import checkpw

        while self._waiting:
            address = next(iter(self._waiting))
            queue = self._waiting.pop(address)
            attempt = next(queue.takers)()
            if queue:
                self._waiting[address] = queue  # to the back
            verdict = await asyncio.to_thread(checkpw, attempt.password, attempt.hashed)
            if not attempt.verdict.done():
                attempt.verdict.set_result(verdict)
