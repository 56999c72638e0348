"""The soak's short form passes, and its checker catches what is planted for it."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h11
import httpx2
import pytest

from midstream.hub import _endings
from soak import records
from soak.checker import ANSWER_STOPPED, CANCELLED, SOURCE_FAILED, WRITER_LOST, check
from soak.records import COMPLETED, NO_ANSWER, NOT_RESUMABLE, Fault, Reading, Run, Sample, Stream
from soak.report import report
from soak.running import STORES, soak
from soak.settings import FULL, SHORT, Kind, Script, script_for
from tests.support.proxy import EARLY, FaultyProxy

SHUT_DOWN = _endings.SHUT_DOWN.message


def found(run):
    return {anomaly.kind for anomaly in check(run)}


@pytest.mark.timeout(300)
def test_the_short_soak_has_no_anomaly(subtests):
    # A soak mostly waits, so all run at the same time.
    with ThreadPoolExecutor(len(STORES)) as pool:
        soaks = {store: pool.submit(soak, store, SHORT) for store in STORES}

    for store, outcome in soaks.items():
        with subtests.test(store):
            run = outcome.result()
            anomalies = check(run)
            assert not anomalies, report(run, anomalies)
            readings = [reading for stream in run.streams for reading in stream.readings]
            assert any(each.ending == COMPLETED and each.reconnections for each in readings)
            assert any(each.ending in (WRITER_LOST, SHUT_DOWN) for each in readings)
            assert any(len(stream.readings) == 2 for stream in run.streams)
            assert sum(run.cuts[stage] for stage in EARLY) > 0
            assert run.entries > 0  # or a long run could not see what stays in the store
            injected = {fault.kind for fault in run.faults} - {Kind.STARVED}
            of_servers = {Kind.WORKER_KILL, Kind.TERM}
            assert injected == (of_servers if store == "sqlite" else set(SHORT.faults))


class Tamperer(FaultyProxy):
    """Breaks no connection, but spoils the third event of each stream, by the stream's number."""

    def __init__(self, backend, seed):
        super().__init__(backend, faults=())
        self._leaked = []

    async def _answer(self, backend, client):
        await client.send(await backend.receive())
        rest = b""
        while isinstance(event := await backend.receive(), h11.Data):
            *frames, rest = (rest + event.data).split(b"\n\n")
            for frame in frames:
                await self._forward(frame + b"\n\n", client)
        await client.send(h11.Data(rest))
        await client.send(event)

    async def _forward(self, frame, client):
        third = re.search(rb"<(\d+) 2>", frame)
        plant = int(third[1]) % 6 if third else None
        spoilt = {0: b"", 1: frame * 2, 2: frame.replace(b" 2>", b" 2!"), 3: b": end\n", 4: b""}
        await client.send(h11.Data(spoilt.get(plant, frame)))
        if plant == 3:
            raise ConnectionResetError
        while plant == 4:  # a stream that is alive by its heartbeats, and never goes on
            await client.send(h11.Data(b": keep-alive\n"))
            await asyncio.sleep(0.1)

        if plant == 5:  # as a gateway that repeats the request without its key
            url = f"{self.backends[0]}/{int(third[1])}"
            await asyncio.to_thread(httpx2.post, url, verify=False, trust_env=False)

    async def _connect(self):
        # A second connection, which is never closed, costs the server a descriptor.
        self._leaked.append(await super()._connect())
        return await super()._connect()


@pytest.mark.timeout(300)
def test_faults_planted_on_the_wire_are_caught():
    quick = {"seconds": 1, "stream_seconds": (0.3, 0.6), "stall_timeout": 0.5, "patience": 3}
    settings = replace(SHORT, streams=40, faults=(), **quick)

    run = soak("sqlite", settings, Tamperer)

    planted = {"loss", "duplicate", "changed", "false success", "hang", "requests", "leak"}
    assert found(run) >= planted


def test_a_seed_fixes_the_scripts():
    def scripts(seed):
        return [script_for(replace(FULL, seed=seed), number) for number in range(50)]

    assert scripts(1) == scripts(1) != scripts(2)


def reading_of(indexes, ending=COMPLETED, *, in_log=True):
    """Of the stream that `run_of` makes, whose event `i` has the digest `i`."""
    digests = list(indexes)
    position = "end" if ending == WRITER_LOST else len(digests)
    error_id = f"ms_1:{position}" if in_log and ending != COMPLETED else None
    return Reading([f"ms_1:{i}" for i in range(len(digests))], digests, ending, error_id, 150)


def run_of(*readings, faults=(), **changes):
    """One stream on server a, whose 20 events were sent one a second from time 100."""
    stream = Stream(0, Script(20, 1), 100, 100.1, server="a", id="ms_1", readings=list(readings))
    stream.requests, stream.relay_port = 1, 4000
    stream.digests, stream.sent_at = list(range(20)), list(range(100, 120))
    stream = replace(stream, **{"finished": True, "stopped_at": 120} | changes)
    samples = [Sample(at, 80_000_000, 900, 700, 5_000_000, 500) for at in range(0, 480, 2)]
    idle = Sample(0, 50_000_000, 7, 19, 0, 0)
    return Run("redis", FULL, [stream], list(faults), fresh=idle, samples=samples, at_rest=idle)


def fault(kind, server=None, at=110, lasting=1, spared=()):
    return Fault(kind, server, at, at + lasting, frozenset(spared))


def test_a_whole_stream_passes():
    assert check(run_of(reading_of(range(20)), reading_of(range(20)))) == []


@pytest.mark.parametrize(
    ("indexes", "kind"),
    [
        ([0, 1, *range(3, 20)], "loss"),
        (range(1, 20), "loss"),
        ([0, 1, 1, *range(2, 20)], "duplicate"),
        ([*range(20), 19], "duplicate"),
        ([1, 0, *range(2, 20)], "reordering"),
        ([0, 77, *range(2, 20)], "changed"),
        ([*range(20), 77], "changed"),
        (range(19), "false success"),
    ],
)
def test_wrong_events_are_caught(indexes, kind):
    assert kind in found(run_of(reading_of(indexes)))


def test_a_wrong_id_is_caught():
    reading = reading_of(range(20))
    reading.ids[4] = "ms_1:5"
    assert found(run_of(reading)) == {"changed"}


def test_success_is_false_if_the_upstream_did_not_finish():
    assert found(run_of(reading_of(range(20)), finished=False)) == {"false success"}


def test_a_hang_that_clears_by_itself_is_caught():
    reading = replace(reading_of(range(20)), waits=[(3, 102, 115)])
    assert found(run_of(reading)) == {"hang"}
    assert found(run_of(reading, faults=[fault(Kind.OUTAGE, at=102, lasting=12)])) == set()
    assert found(run_of(replace(reading, waits=[(15, 102, 115)]))) == set()


def test_no_fault_excuses_a_hang():
    faults = [fault(kind) for kind in Kind]
    hung = reading_of(range(9), records.HUNG, in_log=False)
    assert found(run_of(hung, faults=faults)) == {"hang"}


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (WRITER_LOST, fault(Kind.KILL, "a")),
        (SHUT_DOWN, fault(Kind.TERM, "a")),
        (WRITER_LOST, fault(Kind.CRASH, lasting=8)),
        (_endings.STORE_LOST.message, fault(Kind.OUTAGE, lasting=13)),
        (_endings.TAIL_LOST.message, fault(Kind.ROLLBACK)),
        (records.refused(404), fault(Kind.WIPE, at=140)),
        (records.refused(404), fault(Kind.ROLLBACK, at=100)),
        (WRITER_LOST, fault(Kind.WORKER_KILL, "a", spared=[4001])),
        (WRITER_LOST, fault(Kind.WORKER_PAUSE, "a", lasting=13)),
        (SHUT_DOWN, fault(Kind.WORKER_TERM, "a")),
        (WRITER_LOST, fault(Kind.STARVED, lasting=8)),
        (records.UNREACHED, fault(Kind.KILL, "a", at=99.5)),
        (NO_ANSWER, fault(Kind.TERM, "a", at=99.5)),
        (NO_ANSWER, fault(Kind.CRASH, at=99.5)),
    ],
)
def test_a_failure_needs_its_fault(ending, cause):
    reading = reading_of(range(10), ending, in_log=False)
    assert found(run_of(reading, faults=[cause])) == set()
    assert found(run_of(reading)) == {"unexplained ending"}


@pytest.mark.parametrize(
    ("ending", "other"),
    [
        pytest.param(WRITER_LOST, fault(Kind.KILL, "b"), id="another server"),
        pytest.param(WRITER_LOST, fault(Kind.KILL, "a", at=90), id="before the stream"),
        pytest.param(WRITER_LOST, fault(Kind.KILL, "a", at=130), id="after the stream"),
        pytest.param(WRITER_LOST, fault(Kind.TERM, "a"), id="an orderly stop"),
        pytest.param(WRITER_LOST, fault(Kind.CRASH), id="a quick restart"),
        pytest.param(records.refused(404), fault(Kind.WIPE, at=160), id="after the reader"),
        pytest.param(records.refused(404), fault(Kind.ROLLBACK), id="an old stream"),
        pytest.param(WRITER_LOST, fault(Kind.WORKER_KILL, "a", spared=[4000]), id="another worker"),
        pytest.param(WRITER_LOST, fault(Kind.WORKER_TERM, "a"), id="a worker's orderly stop"),
        pytest.param(WRITER_LOST, fault(Kind.DISCONNECT), id="killed connections"),
        pytest.param(WRITER_LOST, fault(Kind.STARVED), id="a short standstill"),
        pytest.param(records.UNREACHED, fault(Kind.WORKER_KILL, "a", at=99.5), id="a live socket"),
        pytest.param(NO_ANSWER, fault(Kind.KILL, "a", at=99.5), id="a key that can be looked up"),
        pytest.param(NO_ANSWER, fault(Kind.FREEZE, at=99.5), id="a store that kept its keys"),
        pytest.param(NO_ANSWER, fault(Kind.CRASH, at=90), id="long before the request"),
        pytest.param(NOT_RESUMABLE, fault(Kind.CRASH, at=99.5), id="a reserved stream"),
        pytest.param(CANCELLED, fault(Kind.KILL, "a"), id="no cancellation"),
        pytest.param(SOURCE_FAILED, fault(Kind.TERM, "a"), id="a sound upstream"),
    ],
)
def test_a_fault_that_did_not_cause_it_excuses_no_failure(ending, other):
    assert found(run_of(reading_of(range(10), ending), faults=[other])) == {"unexplained ending"}


def test_a_failure_does_not_excuse_the_events_before_it():
    killed = [fault(Kind.KILL, "a")]
    assert found(run_of(reading_of(range(10), WRITER_LOST), faults=killed)) == set()
    assert found(run_of(reading_of(range(2), WRITER_LOST), faults=killed)) == {"loss"}
    assert found(run_of(reading_of(range(20), SOURCE_FAILED), broke=True)) == set()
    assert found(run_of(reading_of(range(19), SOURCE_FAILED), broke=True)) == {"loss"}


@pytest.mark.parametrize(
    ("ending", "error_id"),
    [(SHUT_DOWN, "ms_1:11"), (SHUT_DOWN, "ms_1:end"), (WRITER_LOST, "ms_1:10")],
)
def test_an_error_has_the_next_seq_unless_its_writer_was_lost(ending, error_id):
    reading = replace(reading_of(range(10), ending), error_id=error_id)
    faults = [fault(Kind.KILL, "a"), fault(Kind.TERM, "a")]
    assert found(run_of(reading, faults=faults)) == {"loss"}


def test_an_answer_that_ends_cleanly_half_way_must_fail_as_such():
    stopped = {"script": Script(40, 1, breaks_cleanly=True), "finished": False, "broke": True}
    assert found(run_of(reading_of(range(20), ANSWER_STOPPED), **stopped)) == set()
    assert found(run_of(reading_of(range(19), ANSWER_STOPPED), **stopped)) == {"loss"}
    assert found(run_of(reading_of(range(20)), **stopped)) == {"false success"}
    assert found(run_of(reading_of(range(20), ANSWER_STOPPED))) == {"unexplained ending"}


def test_a_stream_may_be_unknown_once_its_retention_is_over():
    reading = reading_of(range(10), records.refused(404), in_log=False)
    assert found(run_of(replace(reading, ended_at=181))) == set()
    assert found(run_of(replace(reading, ended_at=170))) == {"unexplained ending"}


def test_a_dropped_reader_must_not_hear_of_it():
    told = reading_of(range(10), "The server dropped this connection.", in_log=False)
    assert found(run_of(told, faults=[fault(kind) for kind in Kind])) == {"unexplained ending"}


def test_readers_must_agree():
    readings = reading_of(range(10), WRITER_LOST), reading_of(range(11), WRITER_LOST)
    assert found(run_of(*readings, faults=[fault(Kind.KILL, "a")])) == {"disagreement"}


@pytest.mark.parametrize("requests", [0, 2])
def test_the_upstream_is_asked_once(requests):
    assert found(run_of(reading_of(range(20)), requests=requests)) == {"requests"}


def test_a_fault_excuses_no_call_but_never_a_second():
    reading = reading_of([], NO_ANSWER, in_log=False)
    faults = [fault(kind, at=99.5) for kind in Kind]
    assert found(run_of(reading, faults=faults, requests=0)) == set()
    assert found(run_of(reading, requests=0)) == {"unexplained ending"}
    assert found(run_of(reading, faults=faults, requests=2)) == {"requests"}


def test_only_a_client_that_is_new_to_the_server_may_give_up_early():
    reading = replace(reading_of([], NO_ANSWER, in_log=False), ended_at=102.5)
    assert found(run_of(reading, is_first=True)) == set()
    assert found(run_of(reading)) == {"unexplained ending"}
    assert found(run_of(replace(reading, ended_at=101), is_first=True)) == {"unexplained ending"}


@pytest.mark.parametrize("ending", [NO_ANSWER, NOT_RESUMABLE])
def test_a_request_goes_without_a_key_only_while_the_store_is_away(ending):
    reading = reading_of([], ending, in_log=False)
    assert found(run_of(reading, has_key=False, faults=[fault(Kind.FREEZE, at=99.5)])) == set()
    killed = [fault(Kind.KILL, "a", at=99.5)]
    assert found(run_of(reading, has_key=False, faults=killed)) == {"dropped key"}


def test_a_cancellation_must_stop_the_upstream():
    cancel = {"cancel_sent_at": 103, "cancel_confirmed_at": 103.1}
    reading = reading_of(range(4), CANCELLED)
    assert found(run_of(reading, **cancel, stopped_at=103.2)) == set()
    assert found(run_of(reading, **cancel)) == {"ignored cancel"}


@pytest.mark.parametrize(
    ("name", "each_second"),
    [("memory", 50_000), ("tasks", 50), ("descriptors", 50), ("store", 1e5)],
)
def test_growth_under_load_is_a_leak(name, each_second):
    run = run_of(reading_of(range(20)))
    run.samples = [
        sample._replace(**{name: getattr(sample, name) + each_second * sample.at})
        for sample in run.samples
    ]
    assert found(run) == {"leak"}


@pytest.mark.parametrize("name", ["tasks", "descriptors"])
def test_what_is_left_at_rest_is_a_leak(name):
    run = run_of(reading_of(range(20)))
    run.at_rest = run.fresh._replace(**{name: getattr(run.fresh, name) + 5})
    assert found(run) == {"leak"}


def test_what_outlives_the_retention_is_a_leak():
    assert found(replace(run_of(reading_of(range(20))), unexpired=1)) == {"leak"}


def test_a_server_mishap_is_caught():
    run = replace(run_of(reading_of(range(20))), mishaps=["server a exited by itself with 1"])
    assert found(run) == {"crash"}
