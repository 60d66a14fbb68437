"""What the demo's workloads would tell the agent, as StatsD lines."""

import random
from collections.abc import Callable

_TOKENS_A_STEP = 5 * 16_384
_TOKENS_A_SECOND = 55  # of one request
_PREFILL_SECONDS_A_REQUEST = 0.012


class Traffic:
    def __init__(self, send: Callable[[bytes], None], seed: int) -> None:
        self._send = send
        self._rng = random.Random(seed)

    def step_ended(self, seconds: float) -> None:
        lines = [
            f"demo.train.step:{1000 * seconds:.1f}|ms",
            f"demo.train.tokens:{_TOKENS_A_STEP}|c",
        ]
        self._emit("simulated-pretrain", lines)

    def batch_ended(self, prefill_seconds: float, decode_seconds: float) -> None:
        lines = []
        for _ in range(round(prefill_seconds / _PREFILL_SECONDS_A_REQUEST)):
            first_token = prefill_seconds + self._rng.expovariate(1 / 0.03)  # after some queueing
            decoding = decode_seconds * self._rng.uniform(0.2, 1)
            lines += [
                f"demo.infer.first_token:{1000 * first_token:.1f}|ms",
                f"demo.infer.latency:{1000 * (first_token + decoding):.1f}|ms",
                f"demo.infer.tokens:{round(decoding * _TOKENS_A_SECOND)}|c",
            ]
        self._emit("simulated-chat", lines)

    def _emit(self, model: str, lines: list[str]) -> None:
        self._send("".join(f"{line}|#model:{model}\n" for line in lines).encode())
