"""Compares what each reader got with what the upstream sent and the faults that were injected."""

from bisect import bisect

from midstream.hub import _endings
from soak import records
from soak.levels import leaks
from soak.records import COMPLETED, HUNG, LEFT, NO_ANSWER, NOT_RESUMABLE, Anomaly, refused
from soak.settings import SERVER_FAULTS, Kind

SOURCE_FAILED = _endings.SOURCE_FAILED.message
ANSWER_STOPPED = "The stream's source stopped before the answer was whole."
CANCELLED = _endings.CANCELLED.message
WRITER_LOST = _endings.WRITER_LOST.message
UNKNOWN = ("The stream is unknown, expired or deleted.", refused(404))

# How long a client looks a key up at a server that it has not seen before.
FIRST_PATIENCE = 2

_SHUTDOWNS = {Kind.TERM, Kind.WORKER_TERM}
_OUTAGES = {Kind.OUTAGE, Kind.WORKER_PAUSE}
# After these, the store cannot vouch that a key is unused.
_RESTARTS = {Kind.RESTART, Kind.CRASH, Kind.OUTAGE, Kind.ROLLBACK, Kind.WIPE}
# While the store does not answer, the server takes no key.
_STORE_SILENCES = _RESTARTS | _OUTAGES | {Kind.FREEZE, Kind.DISCONNECT, Kind.STARVED}

# The faults that may cause each ending. A store that is soon back with its data fails no stream.
CAUSES = {
    _endings.SHUT_DOWN.message: _SHUTDOWNS,
    WRITER_LOST: _OUTAGES | {Kind.KILL, Kind.WORKER_KILL, Kind.ROLLBACK},
    _endings.STORE_LOST.message: _OUTAGES,
    _endings.TAIL_LOST.message: {Kind.ROLLBACK},
    refused(400): {Kind.ROLLBACK},
    **{ending: {Kind.WIPE, Kind.ROLLBACK} for ending in UNKNOWN},
    records.UNREACHED: set(SERVER_FAULTS),
    # A starved client may take longer over its request than the server's stall timeout allows.
    NO_ANSWER: _SHUTDOWNS | _RESTARTS | {Kind.STARVED},
}


def check(run):
    """Every `Anomaly` of a run."""
    anomalies = [Anomaly("crash", mishap) for mishap in run.mishaps] + leaks(run)
    for stream in run.streams:
        anomalies += [
            Anomaly(kind, f"stream {stream.number}: {detail}")
            for kind, detail in _check_stream(run, stream)
        ]
    return anomalies


def delays(run, stream, reading):
    """The seconds that each event took to the waiting reader, unless a fault came in between."""
    for index, since, until in reading.waits:
        if index < len(stream.sent_at):
            since = max(since, stream.sent_at[index])
            if not any(fault.began < until and since < fault.ended for fault in run.faults):
                yield until - since


def _check_stream(run, stream):
    yield from _check_asking(run, stream)
    for reading in stream.readings:
        yield from _check_events(stream, reading)
        yield from _check_ending(run, stream, reading)
        if (delay := max(delays(run, stream, reading), default=0)) > run.settings.lease:
            yield "hang", f"an event took {delay:.1f} s to a waiting reader, and nothing was down"
    last_seen = max(reading.ended_at for reading in stream.readings)
    if any(fault.kind is Kind.ROLLBACK for fault in _faults_on(run, stream, last_seen)):
        return  # An ending that one reader saw may be gone for the next, and so may a cancellation.
    # An error without an id is not in the log: it tells how far that one reader came.
    views = {
        (len(reading.ids), reading.ending)
        for reading in stream.readings
        if reading.ending == COMPLETED or reading.error_id
    }
    furthest = max(len(reading.ids) for reading in stream.readings)
    if len(views) > 1 or any(count < furthest for count, _ in views):
        seen = [(len(reading.ids), reading.ending) for reading in stream.readings]
        yield "disagreement", f"its readers saw {seen}"
    confirmed_at = stream.cancel_confirmed_at
    if confirmed_at and stream.stopped_at > confirmed_at + run.settings.lease:
        yield "ignored cancel", "the upstream ran on after a DELETE was confirmed"


def _check_asking(run, stream):
    """No fault excuses a second call. With none at all, the ending is an error to be explained."""
    first = stream.readings[0]
    if stream.requests > 1 or (not stream.requests and (first.ids or first.ending == COMPLETED)):
        yield "requests", f"the upstream was asked {stream.requests} times"
    if not stream.has_key and not _effects_on_asking(run, stream) & _STORE_SILENCES:
        yield "dropped key", "it was sent without a key, and the store was up"


def _check_events(stream, reading):
    """A reader's events must be the upstream's first ones, with ids that count from 0."""
    sent, got = stream.digests, reading.digests
    for index, (id, digest) in enumerate(zip(reading.ids, got, strict=True)):
        if index < len(sent) and digest == sent[index]:
            if id == f"{stream.id}:{index}":
                continue
            yield "changed", f"event {index} has the id {id}"
        elif digest not in sent:
            yield "changed", f"event {index} is none that the upstream sent"
        elif digest in got[:index]:
            yield "duplicate", f"event {sent.index(digest)} came again"
        elif sent[index] in got:
            yield "reordering", f"event {sent.index(digest)} came before event {index}"
        else:
            yield "loss", f"event {index} was skipped"
        return


def _check_ending(run, stream, reading):
    ending, count = reading.ending, len(reading.ids)
    told = f"{ending!r} after {count} of {len(stream.digests)} events"
    faults = _faults_on(run, stream, reading.ended_at)
    if ending == HUNG:
        yield "hang", f"nothing for {run.settings.patience:g} s after {count} events"
    elif ending == COMPLETED:
        if not stream.finished or count < len(stream.digests):
            yield "false success", told
    elif not _is_explained(run, stream, reading, faults):
        kinds = sorted({fault.kind.value for fault in faults})
        yield "unexplained ending", f"{told}; faults: {kinds}"
    elif count < _events_owed(run, stream, reading, faults):
        yield "loss", told
    elif reading.error_id and not any(fault.kind is Kind.ROLLBACK for fault in faults):
        # Nobody knows how far a lost writer came, so its error has no seq.
        position = "end" if ending == WRITER_LOST else count
        if reading.error_id != f"{stream.id}:{position}":
            yield "loss", f"{told}, with the id {reading.error_id}"


def _is_explained(run, stream, reading, faults):
    ending = reading.ending
    if ending == LEFT:
        return len(reading.ids) == stream.script.leave_after
    if ending in (SOURCE_FAILED, ANSWER_STOPPED):
        return stream.broke and stream.script.breaks_cleanly == (ending == ANSWER_STOPPED)
    if ending == CANCELLED:
        return stream.cancel_sent_at is not None and stream.cancel_sent_at < reading.ended_at
    if ending in (NO_ANSWER, NOT_RESUMABLE) and not stream.has_key:
        return True
    if ending == NO_ANSWER:
        is_brief = stream.is_first and reading.ended_at >= stream.asked_at + FIRST_PATIENCE
        return is_brief or bool(_effects_on_asking(run, stream) & CAUSES[ending])
    if ending in UNKNOWN:
        if reading.ended_at > stream.stopped_at + run.settings.retention - run.settings.lag:
            return True
        oldest = stream.answered_at + run.settings.lag  # a rollback takes only the new streams
        faults = [fault for fault in faults if fault.kind is Kind.WIPE or fault.began < oldest]
    return any(_effect(run, fault) in CAUSES.get(ending, ()) for fault in faults)


def _events_owed(run, stream, reading, faults):
    """How many events must come before an error that is in the log."""
    if reading.error_id is None:
        return 0
    if reading.ending in (SOURCE_FAILED, ANSWER_STOPPED):
        return len(stream.digests)
    troubles = [fault.began for fault in faults] + [stream.cancel_sent_at or reading.ended_at]
    return bisect(stream.sent_at, min(troubles) - run.settings.lag)


def _faults_on(run, stream, until):
    """The faults that hit the stream's writer or store while it ran, or wiped it afterwards."""
    return [
        fault
        for fault in run.faults
        if _can_reach(fault, stream)
        and stream.asked_at < fault.ended
        and fault.began < until
        and (fault.kind is Kind.WIPE or fault.began < stream.stopped_at + run.settings.lag)
    ]


def _effects_on_asking(run, stream):
    """Those of the faults around its request. A server takes a moment to find its store again."""
    since, until = stream.asked_at - run.settings.lag, stream.answered_at
    return {
        _effect(run, fault)
        for fault in run.faults
        if fault.began < until and since < fault.ended
        if _can_reach(fault, stream) or fault.kind is Kind.WORKER_PAUSE
    }


def _can_reach(fault, stream):
    return fault.server in (None, stream.server) and stream.relay_port not in fault.spared_ports


def _effect(run, fault):
    """A restart or a freeze is an outage if it took so long that a lease could lapse."""
    slow = fault.ended - fault.began > run.settings.lease / 2
    harmless = fault.kind in (Kind.FREEZE, Kind.RESTART, Kind.CRASH, Kind.STARVED)
    return Kind.OUTAGE if slow and harmless else fault.kind
