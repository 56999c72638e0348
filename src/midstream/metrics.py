"""A hub's activity as Prometheus metrics. Needs the `metrics` extra."""

from midstream.extras import needs_extra
from midstream.hub import Observer, State

with needs_extra("metrics"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

__all__ = ["PrometheusObserver"]

_ENDINGS = (State.COMPLETED, State.FAILED, State.CANCELLED)
_COMMIT_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_FIRST_EVENT_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class PrometheusObserver(Observer):
    """Pass it as `Hub(observer=...)`, to count streams, readers and commits in `registry`.

    That is prometheus-client's default registry unless one is given. A registry takes one
    observer, which any number of hubs can share. It counts by batch, never by event.
    """

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        ended = Counter("midstream_streams", "Streams that ended.", ["ending"], registry=registry)
        self._ended = {state: ended.labels(state.value) for state in _ENDINGS}
        self._readers = Gauge(
            "midstream_readers",
            "Connected readers.",
            multiprocess_mode="livesum",
            registry=registry,
        )
        self._resumes = Counter(
            "midstream_resumes", "Readers that began after an event id.", registry=registry
        )
        self._events = Counter("midstream_events", "Events committed.", registry=registry)
        self._bytes = Counter(
            "midstream_event_bytes", "Bytes of events committed.", registry=registry
        )
        self._commits = Histogram(
            "midstream_commit_seconds",
            "Time that the store took to commit a batch of events.",
            buckets=_COMMIT_BUCKETS,
            registry=registry,
        )
        self._first_events = Histogram(
            "midstream_first_event_seconds",
            "Time from a stream's start to its first event.",
            buckets=_FIRST_EVENT_BUCKETS,
            registry=registry,
        )

    def first_event(self, seconds: float) -> None:
        """Feeds `midstream_first_event_seconds`."""
        self._first_events.observe(seconds)

    def committed(self, events: int, size: int, seconds: float) -> None:
        """Feeds `midstream_commit_seconds`, and the totals of events and of their bytes."""
        self._events.inc(events)
        self._bytes.inc(size)
        self._commits.observe(seconds)

    def stream_ended(self, state: State) -> None:
        """Feeds `midstream_streams_total`."""
        self._ended[state].inc()

    def reader_joined(self, resumed: bool) -> None:
        """Raises `midstream_readers`, and for a resume `midstream_resumes_total`."""
        self._readers.inc()
        if resumed:
            self._resumes.inc()

    def reader_left(self) -> None:
        """Lowers `midstream_readers`."""
        self._readers.dec()
