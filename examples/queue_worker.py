"""A worker outside the web process: it answers queued prompts into a store that the web app shares.

    echo '{"stream_id": "job-1", "prompt": "Hello"}' |
        python examples/queue_worker.py sqlite:///streams.db

Lines of JSON on standard input stand in for the queue. The web app chooses each job's stream id,
and serves it with `await hub.reply(stream_id, last_event_id)`. That is a 404 until a worker has
taken the job. The model is named by MODEL, OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import asyncio
import json
import os
import sys

from openai import AsyncOpenAI, OpenAIError

from midstream import StreamEnded, StreamExists
from midstream.hub import Hub

JOBS_AT_ONCE = 20


async def answer(hub, client, stream_id, prompt):
    """Runs one job, and says what became of it."""
    try:
        # If this block raises or the worker dies, readers get what was written and then an error.
        async with hub.writer(stream_id) as writer:
            chunks = await client.chat.completions.create(
                model=os.environ.get("MODEL", "gpt-4o-mini"),
                messages=[{"role": "user", "content": prompt}],
                stream=True,
            )
            finished = False
            async with chunks:
                async for chunk in chunks:
                    for choice in chunk.choices:
                        if choice.delta.content:
                            await writer.send({"text": choice.delta.content}, event="token")
                        finished = finished or choice.finish_reason is not None
            if not finished:  # the SDK takes an answer that stops early for a whole one
                raise OpenAIError("the answer was cut short")
    except StreamExists:
        return "skipped"  # queues deliver some jobs twice, and only one writer gets the id
    except StreamEnded:
        return "stopped"  # as by `hub.cancel(stream_id)`, in any process
    except OpenAIError as error:
        print(error, file=sys.stderr)
        return "failed"
    return "completed"  # and committed, so the job can be acknowledged


async def main(store_url):
    slots = asyncio.Semaphore(JOBS_AT_ONCE)

    async def work(job):
        outcome = await answer(hub, client, job["stream_id"], job["prompt"])
        print(job["stream_id"], outcome, flush=True)
        slots.release()

    async with Hub(store_url) as hub, AsyncOpenAI() as client, asyncio.TaskGroup() as jobs:
        while line := await asyncio.to_thread(sys.stdin.readline):
            if line.strip():
                await slots.acquire()
                jobs.create_task(work(json.loads(line)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "sqlite:///streams.db"))
