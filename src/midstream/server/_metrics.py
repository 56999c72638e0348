"""What the server reports to Prometheus: its hub's activity and its tasks, over all workers."""

import asyncio
import os

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from midstream.metrics import PrometheusObserver

# prometheus-client reads this as it is imported, and then keeps its values in files there.
SHARED_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"


class Metrics(PrometheusObserver):
    """With `shared`, it reports the sum of all workers."""

    def __init__(self, *, shared: bool) -> None:
        self._exposed = own = CollectorRegistry()
        if shared:
            self._exposed = CollectorRegistry()
            MultiProcessCollector(self._exposed, os.environ[SHARED_DIRECTORY])  # type: ignore[no-untyped-call]
        super().__init__(own)
        self._tasks = Gauge(
            "midstream_tasks", "Live asyncio tasks.", multiprocess_mode="livesum", registry=own
        )

    def render(self) -> bytes:
        return generate_latest(self._exposed)

    def count_tasks(self) -> None:
        """Each worker calls this now and then, since a scrape reaches only one of them."""
        self._tasks.set(len(asyncio.all_tasks()))
