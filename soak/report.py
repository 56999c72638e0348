"""A run's counts and anomalies as text."""

from collections import Counter
from statistics import median

from soak.checker import delays
from soak.levels import trends

_ANOMALIES_SHOWN = 40


def report(run, anomalies):
    settings = run.settings
    readings = [reading for stream in run.streams for reading in stream.readings]
    at_once = [sample.streams for sample in run.samples] or [0]
    waits = sorted(
        delay
        for stream in run.streams
        for reading in stream.readings
        for delay in delays(run, stream, reading)
    ) or [0]
    cancelled = [stream for stream in run.streams if stream.cancel_sent_at]
    lines = [
        f"{run.store}: {settings.seconds:g} s, seed {settings.seed}, {run.cores:.2f} cores",
        f"Streams: {len(run.streams):,}; running at once: median {median(at_once):.0f}, "
        f"most {max(at_once)}",
        f"Requests: {sum(stream.posts for stream in run.streams):,} POSTs, "
        f"{sum(stream.requests for stream in run.streams):,} calls to the upstream; "
        f"{sum(not stream.has_key for stream in run.streams):,} streams went without a key",
        f"Events: {sum(len(stream.digests) for stream in run.streams):,} sent, "
        f"{sum(len(reading.ids) for reading in readings):,} read",
        f"Readers: {len(readings):,}, of which {sum(each.stalled for each in readings):,} stalled",
        f"Seconds to a waiting reader, between faults: median {median(waits):.3f}, "
        f"99th percentile {waits[len(waits) * 99 // 100]:.3f}, most {waits[-1]:.3f}",
        f"Cancellations: {len(cancelled):,} sent, "
        f"{sum(bool(stream.cancel_confirmed_at) for stream in cancelled):,} confirmed",
        *_table("Connections broken", run.cuts),
        *_table("Why the clients tried again", run.reasons),
        *_table("Faults", Counter(fault.kind for fault in run.faults)),
        *_table("Endings", Counter(reading.ending for reading in readings)),
        *_levels(run),
        *_table(f"Anomalies: {len(anomalies)}", Counter(kind for kind, _ in anomalies)),
        *(f"{kind}: {detail}" for kind, detail in anomalies[:_ANOMALIES_SHOWN]),
    ]
    return "\n".join(lines)


def _levels(run):
    yield "The store, and the server that lived to the end"
    yield f"  tasks, fresh and at rest: {run.fresh.tasks}, {run.at_rest.tasks}"
    yield f"  descriptors, fresh and at rest: {run.fresh.descriptors}, {run.at_rest.descriptors}"
    for name, (early, late) in trends(run).items():
        yield f"  {name}, early and late under load: {early:,.0f}, {late:,.0f}"
    yield f"  entries in the store after the load: {run.entries:,}"
    if run.unexpired is None:
        yield "  The run is too short to judge growth and expiry."
    else:
        yield f"  entries in the store after the retention: {run.unexpired}"


def _table(title, counts):
    return [title, *(f"{count:9,}  {name}" for name, count in counts.most_common())]
