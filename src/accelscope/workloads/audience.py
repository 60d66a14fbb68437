"""Who scrapes the agent, and how much of its past they have seen."""

import math

ATTENTION_SECONDS = 75.0
"""How long a scraper is waited for: longer than Prometheus' default interval of a minute."""

_MAX_SCRAPERS = 64


class Audience:
    def __init__(self) -> None:
        self._seen: dict[str, float] = {}  # the scraper that has been away longest is first

    def note(self, scraper: str, viewed_at: float) -> None:
        self._seen.pop(scraper, None)
        self._seen[scraper] = viewed_at
        if len(self._seen) > _MAX_SCRAPERS:
            del self._seen[next(iter(self._seen))]

    def seen_until(self, now: float) -> float:
        """What was there before this time, every current scraper has seen, and at least one."""
        current = [at for at in self._seen.values() if now - at <= ATTENTION_SECONDS]
        return min(current) if current else max(self._seen.values(), default=-math.inf)
