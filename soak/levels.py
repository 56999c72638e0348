"""Whether the server that lived to the end, and the store, kept to their size."""

from statistics import median

from soak.records import Anomaly

# What a server opens only once it has streams: connections to the store, and the sample's own.
_SPARE = {"tasks": 2, "descriptors": 4}
# The counts follow the server's share of the streams, which doubles when the other one is killed.
_GROWTH = {"memory": 1.1, "tasks": 2, "descriptors": 2, "store": 1.5}


def leaks(run):
    found = leaks_at_rest(run) + [
        Anomaly("leak", f"{name} grew from {early:,.0f} to {late:,.0f} under a steady load")
        for name, (early, late) in trends(run).items()
        if late > early * _GROWTH[name]
    ]
    if run.unexpired:
        found.append(Anomaly("leak", f"the store keeps {run.unexpired} entries past the retention"))
    return found


def leaks_at_rest(run):
    """With no stream left, the server must be as it was before the first."""
    counts = {name: (getattr(run.fresh, name), getattr(run.at_rest, name)) for name in _SPARE}
    return [
        Anomaly("leak", f"{after} {name} at rest, and {before} at the start")
        for name, (before, after) in counts.items()
        if after > before + _SPARE[name]
    ]


def trends(run):
    """The levels in the samples' second quarter and of their last.

    The first quarter is for warming up. There are none if that is too short to fill the store.
    """
    samples, quarter = run.samples, len(run.samples) // 4
    if not samples or samples[quarter].at - samples[0].at < run.settings.retention:
        return {}
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {name: tuple(_level(name, part) for part in parts) for name in _GROWTH}


def _level(name, samples):
    # The store counts by its peak, since a fault may have emptied it for half of the time.
    return (max if name == "store" else median)(getattr(sample, name) for sample in samples)
