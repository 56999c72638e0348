"""examples/queue_worker.py, as a process beside a hub that reads what it writes."""

import asyncio
import json
import os
import sys
from subprocess import PIPE

from midstream.errors import StreamFailed
from midstream.hub import Hub
from tests.stores.readers import Reading
from tests.support.environment import ROOT
from tests.support.models import TEXT, WORDS, MockModel
from tests.support.servers import running, serving
from tests.support.waiting import eventually


def text_of(reading):
    return "".join(json.loads(data)["text"] for _, data in reading.events)


async def test_jobs_are_completed_once_failed_or_stopped(tmp_path):
    url = f"sqlite:///{tmp_path}/streams.db"
    model = MockModel()

    async def submit(stream_id):
        print(json.dumps({"stream_id": stream_id, "prompt": "Hi"}), file=worker.stdin, flush=True)

        async def taken():
            return stream_id in [status.stream_id for status in await hub.streams()]

        await eventually(taken, timeout=60)
        return Reading(hub, stream_id)

    async def outcome():
        return (await asyncio.to_thread(worker.stdout.readline)).strip()

    with serving(model) as model_url:
        command = sys.executable, ROOT / "examples/queue_worker.py", url
        env = os.environ | {"OPENAI_BASE_URL": f"{model_url}/v1", "OPENAI_API_KEY": "key"}
        with running(command, stdin=PIPE, stdout=PIPE, text=True, env=env) as worker:
            async with Hub(url) as hub:
                for expected in ("completed", "skipped"):
                    reading = await submit("whole")
                    assert (await reading, text_of(reading)) == (None, TEXT)
                    assert await outcome() == f"whole {expected}"
                assert model.calls.total() == 1

                model.fail_after = 4
                reading = await submit("broken")
                assert isinstance(await reading, StreamFailed)
                assert text_of(reading) == "".join(WORDS[:3])
                assert await outcome() == "broken failed"

                model.fail_after, model.words, model.delay = None, WORDS * 1000, 0.01
                reading = await submit("endless")
                await reading.gets(1)
                await hub.cancel("endless")
                assert isinstance(await reading, StreamFailed)
                assert await outcome() == "endless stopped"
                await eventually(lambda: model.abandoned)

            worker.stdin.close()
            assert worker.wait(20) == 0
