"""The Prometheus observer, as an app uses it."""

import subprocess
import sys

from prometheus_client import CollectorRegistry

from midstream.hub import Hub
from midstream.metrics import PrometheusObserver
from tests.hub.support import collect, items, write


async def test_an_apps_hubs_are_counted_in_its_own_registry():
    registry = CollectorRegistry()
    observer = PrometheusObserver(registry)
    async with Hub(observer=observer) as hub, Hub(observer=observer) as other:
        await collect(hub.events(await hub.topic("chat").start(items("a", "b")), after=0))
        await write(other, ["c"])
        await hub.cancel(await hub.reserve())
        await hub.reserve()
    samples = [sample for family in registry.collect() for sample in family.samples]
    endings = {s.labels["ending"]: s.value for s in samples if s.name == "midstream_streams_total"}
    assert endings == {"completed": 2, "failed": 0, "cancelled": 1}
    names = ["events_total", "resumes_total", "readers", "first_event_seconds_count"]
    assert [registry.get_sample_value(f"midstream_{name}") for name in names] == [3, 1, 0, 2]


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_it_uses_the_default_registry_and_loads_no_server():
    result = run(
        "import sys, prometheus_client, midstream.metrics\n"
        "midstream.metrics.PrometheusObserver()\n"
        "print(prometheus_client.REGISTRY.get_sample_value('midstream_readers'))\n"
        "print({'starlette', 'click', 'midstream.server'} & set(sys.modules))"
    )
    assert result.stdout.split() == ["0.0", "set()"], result.stderr


def test_without_prometheus_client_it_names_its_extra():
    result = run("import sys; sys.modules['prometheus_client'] = None; import midstream.metrics")
    assert "midstream[metrics]" in result.stderr
