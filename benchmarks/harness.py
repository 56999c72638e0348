"""What the suites share: their options, their result rows and a fair way to time contenders."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Options:
    scale: float = 1
    quick: bool = False

    @property
    def rounds(self) -> int:
        return 3 if self.quick else 9

    def size(self, usual: int) -> int:
        """The size to give an input: `usual` times the scale, and a fifth of that when quick."""
        return max(1, round(usual * self.scale / (5 if self.quick else 1)))


@dataclass
class Row:
    """One result. `ratio` says how many times better we are than the peer.

    `goal` is the least ratio that we aim for or, in a row without a peer, the worst figure.
    """

    work: str
    case: str
    ours: float
    unit: str
    peer: str | None = None
    theirs: float | None = None
    goal: float | None = None
    lower_is_better: bool = False
    slower_peers: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        if self.theirs is None:
            return None
        return self.theirs / self.ours if self.lower_is_better else self.ours / self.theirs

    @property
    def missed(self) -> bool:
        if self.goal is None:
            return False
        if self.ratio is not None:
            return self.ratio < self.goal
        return self.ours > self.goal if self.lower_is_better else self.ours < self.goal


class ContenderFailed(Exception):
    """A contender gave no figure. The message names it."""


@dataclass(frozen=True)
class Spoiled:
    """What a suite yields in place of a row for which a contender gave no figure."""

    work: str
    case: str
    reason: str


@contextmanager
def blaming(contender: str) -> Iterator[None]:
    """Turn whatever goes wrong in the block into a failure of this contender."""
    try:
        yield
    except ContenderFailed:
        raise
    except Exception as error:
        raise ContenderFailed(f"{contender} failed: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Contender:
    """`run` is timed. `answer` is not: it brings what `run` returned to a form all can share."""

    name: str
    run: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda result: result


def cpu_seconds(run: Callable[[], Any]) -> float:
    """The CPU time of one call, with the garbage collector on, as it is for users."""
    started = time.process_time()
    run()
    return time.process_time() - started


def best_times(options: Options, runs: list[Callable[[], Any]]) -> list[float]:
    """The least CPU time of each run. They take turns, so that all meet the same noise."""
    gc.collect()
    gc.freeze()  # Otherwise collections would be charged for whatever else has been imported.
    try:
        rounds = [[cpu_seconds(run) for run in runs] for _ in range(options.rounds)]
    finally:
        gc.unfreeze()
    return [min(times) for times in zip(*rounds, strict=True)]


def compare(
    options: Options,
    work: str,
    case: str,
    ours: Contender,
    peers: list[Contender],
    *,
    amount: float,
    unit: str = "events/s",
    goal: float | None = None,
) -> Row:
    """Time contenders that each do `amount` of work, and set ours against the fastest peer."""
    expected = ours.answer(ours.run())
    for peer in peers:
        if peer.answer(peer.run()) != expected:
            raise AssertionError(f"{work}, {case}: {peer.name} and {ours.name} disagree")
    del expected

    our_time, *times = best_times(options, [contender.run for contender in (ours, *peers)])
    rates = {peer.name: amount / seconds for peer, seconds in zip(peers, times, strict=True)}
    fastest = max(rates, key=rates.__getitem__)
    theirs = rates.pop(fastest)
    return Row(work, case, amount / our_time, unit, fastest, theirs, goal, slower_peers=rates)


def geometric_mean(rows: Iterable[Row], *, goal: float | None = None) -> Row:
    """One row that sums up rows of the same work and unit."""
    rows = list(rows)
    peers = {row.peer for row in rows}
    return Row(
        rows[0].work,
        "geometric mean",
        statistics.geometric_mean(row.ours for row in rows),
        rows[0].unit,
        peers.pop() if len(peers) == 1 else "the fastest peer of each",
        statistics.geometric_mean(row.theirs for row in rows),
        goal,
        rows[0].lower_is_better,
    )
