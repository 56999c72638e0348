"""Reads the agent of a2a_agent.py with the official client, then replays part of the task.

python examples/a2a_client.py [URL]
"""

import asyncio
import sys

from a2a.client import ClientCallContext, ClientConfig, create_client
from a2a.helpers import get_artifact_text, new_text_message
from a2a.types import Role, SendMessageRequest, SubscribeToTaskRequest

from midstream.client import AsyncClient
from midstream.sse import event_id


async def show(label, events):
    """Prints the artifact's chunks as they come, and returns the task's id."""
    print(label, end=": ")
    async for event in events:
        if event.HasField("artifact_update"):
            print(get_artifact_text(event.artifact_update.artifact), end="", flush=True)
    print()
    return event.status_update.task_id


async def main(url):
    # With midstream's HTTP client, a cut connection is resumed before the SDK notices it.
    async with AsyncClient() as http:
        client = await create_client(url, ClientConfig(httpx_client=http))
        request = SendMessageRequest(message=new_text_message("Count.", role=Role.ROLE_USER))
        task_id = await show("live", client.send_message(request))

        # Any client can ask for what follows an event, even now that the task is over.
        # Events 0 and 1 were the task and its `working` status, so event 6 was the fifth chunk.
        after = ClientCallContext(service_parameters={"Last-Event-ID": event_id(task_id, 6)})
        await show("replay", client.subscribe(SubscribeToTaskRequest(id=task_id), context=after))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:9999"))
