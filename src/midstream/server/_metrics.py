"""The hub's activity as Prometheus metrics."""

import asyncio
import os

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from midstream.hub import Observer, State

# prometheus-client reads this as it is imported, and then keeps its values in files there.
SHARED_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

_COMMIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_FIRST_EVENT_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Observer):
    """Counts by batch, never by event. With `shared`, it reports the sum of all workers."""

    def __init__(self, *, shared: bool) -> None:
        self._exposed = own = CollectorRegistry()
        if shared:
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed, os.environ[SHARED_DIRECTORY])  # type: ignore[no-untyped-call]
        ended = Counter("midstream_streams", "Streams that ended.", ["ending"], registry=own)
        self._ended: dict[State, Counter] = {
            state: ended.labels(state.value) for state in State if state is not State.RUNNING
        }
        self._readers = Gauge(
            "midstream_readers", "Connected readers.", multiprocess_mode="livesum", registry=own
        )
        self._tasks = Gauge(
            "midstream_tasks", "Live asyncio tasks.", multiprocess_mode="livesum", registry=own
        )
        self._resumes = Counter(
            "midstream_resumes", "Readers that began after an event id.", registry=own
        )
        self._events = Counter("midstream_events", "Events committed.", registry=own)
        self._bytes = Counter("midstream_event_bytes", "Bytes of events committed.", registry=own)
        self._commits = Histogram(
            "midstream_commit_seconds",
            "Time that the store took to commit a batch of events.",
            buckets=_COMMIT_BUCKETS,
            registry=own,
        )
        self._first_events = Histogram(
            "midstream_first_event_seconds",
            "Time from a response's headers to its first event.",
            buckets=_FIRST_EVENT_BUCKETS,
            registry=own,
        )

    def render(self) -> bytes:
        return generate_latest(self._exposed)

    def count_tasks(self) -> None:
        """Each worker calls this now and then, since a scrape reaches only one of them."""
        self._tasks.set(len(asyncio.all_tasks()))

    def first_event(self, seconds: float) -> None:
        self._first_events.observe(seconds)

    def committed(self, events: int, size: int, seconds: float) -> None:
        self._events.inc(events)
        self._bytes.inc(size)
        self._commits.observe(seconds)

    def stream_ended(self, state: State) -> None:
        self._ended[state].inc()

    def reader_joined(self, resumed: bool) -> None:
        self._readers.inc()
        if resumed:
            self._resumes.inc()

    def reader_left(self) -> None:
        self._readers.dec()
