"""The list of streams: finding them, and saying what each is and how it went.

A stream's state does not say whether its answer is good. One whose task failed has completed, and
one that was cut has failed. So the page shows a verdict instead, in the words of `midstream read`.
The writer stores what it takes for every stream of a known kind. Any other is read here, once.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec import Struct

from midstream.errors import (
    EventsExpired,
    MidstreamError,
    StreamFailed,
    StreamTruncated,
    UnknownStream,
)
from midstream.formats import STOPPED
from midstream.formats.answers import describe
from midstream.hub import Hub, State, Status
from midstream.hub.interface import session_of, was_cut
from midstream.server._health import PROBE_PREFIX
from midstream.server.console._fold import Fold
from midstream.stores.limits import CHUNK_BYTES, MIB

# A stream's place in the list: when it was created, and its id.
Place: TypeAlias = tuple[float, str]
Row: TypeAlias = dict[str, Any]

_PAGE = 50
_SCANNED_AT_ONCE = 1000
_LABEL_CHARACTERS = 200
_REASON_CHARACTERS = 2000
# How much of a stream is read for its verdict, and for how many streams that is remembered.
_MOST_READ = 4 * MIB
_REMEMBERED = 1000


class Verdict(Struct, frozen=True):
    """`state` is a `State` or "truncated". `words` are `read`'s, and `reason` is the real cause."""

    state: str
    words: str = ""
    reason: str = ""


def verdict_of(status: Status, fault: MidstreamError | None = None) -> Verdict:
    """`fault` is what `midstream read` finds in the stream's events, if they were all read."""
    cause = status.cause
    if status.state is State.CANCELLED:
        return Verdict(status.state, status.error or "", status.error or "")
    if was_cut(status.error, cause):
        fault = fault if isinstance(fault, StreamTruncated) else StreamTruncated(cause)
    elif status.state is State.FAILED:
        # That a failed stream's events stop short is no news.
        is_telling = fault is not None and not isinstance(fault, StreamTruncated)
        fault = fault if is_telling else StreamFailed(status.error)
    elif fault is None and cause:
        fault = StreamTruncated(cause) if cause.startswith(STOPPED) else StreamFailed(cause)
    if fault is None:
        return Verdict(status.state)
    state = "truncated" if isinstance(fault, StreamTruncated) else State.FAILED
    words, reason = describe(fault), cause or status.error or str(fault)
    return Verdict(state, words[:_REASON_CHARACTERS], reason[:_REASON_CHARACTERS])


@dataclass(frozen=True)
class Query:
    """`search` is a topic, or the start of an id."""

    state: State | None
    search: str
    before: Place | None


class Listing:
    """Each of its pages has `streams`, and the place at which the `next` page begins, if any."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._verdicts: dict[Place, Verdict] = {}

    async def page(self, query: Query) -> dict[str, object]:
        found, following = await self._find(query, query.state, _PAGE)
        rows = [await self.row(status) for status in found]
        if query.state is State.COMPLETED:
            rows = [row for row in rows if row["state"] == State.COMPLETED]
        return {"streams": rows, "next": following}

    async def flawed(self, query: Query) -> dict[str, object]:
        """Completed streams whose answer is no good. No store has an index of them."""
        found, following = await self._find(query, State.COMPLETED, _SCANNED_AT_ONCE)
        flawed = [status for status in found if status.cause]
        if len(flawed) > _PAGE:
            flawed, following = flawed[:_PAGE], _place(flawed[_PAGE - 1])
        return {"streams": [await self.row(status) for status in flawed], "next": following}

    async def row(self, status: Status) -> Row:
        is_unjudged = status.state is State.COMPLETED and not (status.kind or status.cause)
        verdict = await self._read_verdict(status) if is_unjudged else verdict_of(status)
        return {
            "stream_id": status.stream_id,
            "title": (status.topic or status.path or "")[:_LABEL_CHARACTERS],
            "model": status.model or status.kind or "",
            "state": verdict.state,
            "reason": verdict.reason[:_LABEL_CHARACTERS],
            "events": status.events,
            "first": status.first,
            "readers": status.readers,
            "created_at": status.created_at,
            "ended_at": status.ended_at,
        }

    async def _find(
        self, query: Query, state: State | None, limit: int
    ) -> tuple[list[Status], Place | None]:
        # The log quotes an id and ends it with dots, and the page with an ellipsis.
        prefix = query.search.strip(" '\"").removesuffix("…")
        streams, before = self._hub.streams, query.before
        found = await streams(limit + 1, before=before, state=state, id_prefix=prefix)
        if query.search:
            found += await streams(limit + 1, before=before, state=state, topic=query.search)
        by_place = {_place(status): status for status in found}
        places = sorted(by_place, reverse=True)
        listed = [by_place[at] for at in places[:limit] if not at[1].startswith(PROBE_PREFIX)]
        return listed, places[limit - 1] if len(places) > limit else None

    async def _read_verdict(self, status: Status) -> Verdict:
        place = _place(status)
        if (verdict := self._verdicts.get(place)) is None:
            verdict = self._verdicts[place] = verdict_of(status, await self._read_fault(status))
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    async def _read_fault(self, status: Status) -> MidstreamError | None:
        fold, size = Fold(), 0
        try:
            stream = await (await session_of(self._hub)).stream(status.stream_id)
            async for segment in stream.segments(0, status.events):
                if size > (_MOST_READ if fold.recognised else CHUNK_BYTES):
                    return fold.fault
                size += len(segment.data)
                await fold.push(segment)
        except (UnknownStream, EventsExpired):
            return None
        fold.finish()
        return fold.fault


def _place(status: Status) -> Place:
    return status.created_at, status.stream_id
