"""What the suites share: their options, their result rows and a fair way to time contenders."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from midstream.sse import framing

BUILD = "interpreted" if framing.__file__.endswith(".py") else "compiled"

# The servers of tests/support skip or fail a test when their program is missing.
FAILURES = Exception, pytest.skip.Exception, pytest.fail.Exception


@dataclass(frozen=True)
class Options:
    scale: float = 1
    quick: bool = False

    @property
    def rounds(self) -> int:
        return 2 if self.quick else 5

    @property
    def long_rounds(self) -> int:
        """For work that takes seconds, such as streams at a model's pace."""
        return 1 if self.quick else 2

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
    except FAILURES as error:
        raise ContenderFailed(f"{contender} failed: {type(error).__name__}: {error}") from error


Figure = float | ContenderFailed


def attempt(contender: str, run: Callable[[], Any]) -> Any:
    """What `run` returns or, in its place, this contender's failure."""
    try:
        with blaming(contender):
            return run()
    except ContenderFailed as failure:
        return failure


def take_turns(
    rounds: int, runs: Mapping[str, Callable[[], Any]], best: Callable[[list], Any] = min
) -> dict[str, Any]:
    """Each contender's best figure, or its failure. In turns, all meet the same noise."""
    figures = {name: [] for name in runs}
    failures = {}
    for _ in range(rounds):
        for name, run in runs.items():
            if name not in failures:
                figures[name].append(figure := attempt(name, run))
                if isinstance(figure, ContenderFailed):
                    failures[name] = figure
    return {name: failures.get(name) or best(figures[name]) for name in runs}


def member(result: Any, name: str) -> Figure:
    """One of the figures of a run that gives several."""
    return result if isinstance(result, ContenderFailed) else getattr(result, name)


def row(
    work: str,
    case: str,
    ours: Figure,
    unit: str,
    peer: str | None = None,
    theirs: Figure | None = None,
    goal: float | None = None,
    lower_is_better: bool = False,
) -> Row | Spoiled:
    for figure in ours, theirs:
        if isinstance(figure, ContenderFailed):
            return Spoiled(work, case, str(figure))
    return Row(work, case, ours, unit, peer, theirs, goal, lower_is_better)


cost = partial(row, lower_is_better=True)


def at_most_more(percent: float) -> float:
    """The goal, as a ratio, of costing at most so much more than the peer."""
    return round(100 / (100 + percent), 2)


def in_parts(options: Options, *parts: Callable[[Options], Iterator]) -> Iterator[Row | Spoiled]:
    """The rows of each part. One that breaks off does not stop the next."""
    for part in parts:
        try:
            with blaming(part.__name__):
                yield from part(options)
        except ContenderFailed as failure:
            yield Spoiled(part.__name__, "its remaining rows", str(failure))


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
    amount: float | None = None,
    unit: str = "events/s",
    goal: float | None = None,
) -> Row | Spoiled:
    """Time contenders that each do `amount` of work, and set ours against the fastest peer.

    Without `amount`, it is the length of their answer.
    """
    contenders = [ours, *peers]
    runs = [blaming(contender.name)(contender.run) for contender in contenders]
    try:
        answer = shared_answer(contenders)
        amount = amount or len(answer)
        del answer
        our_time, *times = best_times(options, runs)
    except ContenderFailed as failure:
        return Spoiled(work, case, str(failure))
    rates = {peer.name: amount / seconds for peer, seconds in zip(peers, times, strict=True)}
    fastest = max(rates, key=rates.__getitem__)
    theirs = rates.pop(fastest)
    return Row(work, case, amount / our_time, unit, fastest, theirs, goal, slower_peers=rates)


def shared_answer(contenders: list[Contender]) -> Any:
    ours, *peers = contenders
    with blaming(ours.name):
        expected = ours.answer(ours.run())
    for peer in peers:
        with blaming(peer.name):
            if peer.answer(peer.run()) != expected:
                raise ContenderFailed(f"{peer.name} and {ours.name} disagree")
    return expected


def geometric_mean(rows: Sequence[Row | Spoiled], *, goal: float | None = None) -> Row | Spoiled:
    """One row that sums up rows of the same work and unit."""
    for each in rows:
        if isinstance(each, Spoiled):
            return Spoiled(each.work, "geometric mean", each.reason)
    peers = {each.peer for each in rows}
    return Row(
        rows[0].work,
        "geometric mean",
        statistics.geometric_mean(each.ours for each in rows),
        rows[0].unit,
        peers.pop() if len(peers) == 1 else "the fastest peer of each",
        statistics.geometric_mean(each.theirs for each in rows),
        goal,
        rows[0].lower_is_better,
    )
