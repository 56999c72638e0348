"""How long to wait between attempts, and when to stop."""

import random

FIRST_DELAY = 0.05
MAX_DELAY = 5.0


class Backoff:
    """The delays of one outage, which begins with the first failure after any progress.

    It does not begin with that progress itself, or a caller who reads slowly would use up the
    time meant for reconnecting.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._deadline: float | None = None
        self._ceiling = 0.0

    def end_outage(self) -> None:
        """Make the next retry immediate, and give it all the patience there is."""
        self._deadline = None
        self._ceiling = 0.0

    def relax(self) -> None:
        """Go back to the shortest delay, while the outage goes on."""
        self._ceiling = min(self._ceiling, FIRST_DELAY)

    def remaining(self, now: float) -> float:
        return self._patience if self._deadline is None else self._deadline - now

    def delay(self, now: float, at_least: float = 0.0) -> float | None:
        """The seconds to wait before the next attempt, or `None` to give up."""
        if self._deadline is None:
            self._deadline = now + at_least + self._patience
        if now >= self._deadline:
            return None
        ceiling = self._ceiling
        self._ceiling = min(MAX_DELAY, max(FIRST_DELAY, 2 * ceiling))
        return min(at_least + random.uniform(ceiling / 2, ceiling), self._deadline - now)
