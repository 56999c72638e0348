"""A hub in a process of its own. It takes commands and makes reports, as lines of JSON."""

import asyncio
import itertools
import json
import os
import resource
import signal
import sys
import time
from contextlib import asynccontextmanager

from midstream.errors import MidstreamError
from midstream.hub import Hub


def payload(number):
    return f"{number} {'é海 ' * 30}"


class Process:
    """The test's end. `reports` holds all that the process has said, as `[kind, *details]`."""

    def __init__(self, child):
        self.child = child
        self.reports = []
        self.listening = asyncio.create_task(self._listen())

    async def _listen(self):
        async for line in self.child.stdout:
            if line.endswith(b"\n"):  # or it was killed in the middle of a report
                self.reports.append(json.loads(line))

    def tell(self, *command):
        self.child.stdin.write(json.dumps(command).encode() + b"\n")

    def said(self, *start):
        """The rest of each report that begins so."""
        size = len(start)
        return [tuple(report[size:]) for report in self.reports if tuple(report[:size]) == start]

    async def says(self, *start):
        async with asyncio.timeout(30):
            while not (found := self.said(*start)):
                assert not self.listening.done(), f"it exited after {self.reports[-3:]}"
                await asyncio.sleep(0.005)
        return found[0]

    async def ask(self, *command):
        self.reports[:] = [report for report in self.reports if report[0] != command[0]]
        self.tell(*command)
        return await self.says(command[0])

    def pause(self):
        self.child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.child.pid, os.WSTOPPED)

    def resume(self):
        self.child.send_signal(signal.SIGCONT)

    async def kill(self):
        if self.child.returncode is None and not self.listening.done():
            self.child.kill()
        await self.listening
        await self.child.wait()

    async def stop(self):
        """Lets it close its hub and exit."""
        self.child.stdin.close()
        await self.listening
        assert await self.child.wait() == 0


@asynccontextmanager
async def hub_process(url, **limits):
    """The hub opens with the first command that needs it."""
    pipe = asyncio.subprocess.PIPE
    command = sys.executable, __file__, url, json.dumps(limits)
    process = Process(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))
    try:
        await process.says("ready")
        yield process
    finally:
        await process.kill()


def report(*parts):
    print(json.dumps(parts), flush=True)


class Commands:
    """The process's end."""

    def __init__(self, hub):
        self.hub = hub
        self.produced = 0
        self.finishing = False

    async def write(self, stream_id, pause, count=None):
        async def source():
            try:
                for number in itertools.islice(itertools.count(), count):
                    if self.finishing:
                        return
                    self.produced += 1
                    yield payload(number)
                    await asyncio.sleep(pause)
            finally:
                report("closed", stream_id, time.time())

        await self.hub.start(source(), stream_id=stream_id)
        report("started", stream_id)

    async def read(self, stream_id, after=None):
        async for event in self.hub.events(stream_id, after):
            report("event", stream_id, event.id, event.data)
        report("completed", stream_id)

    async def finish(self):
        self.finishing = True

    async def usage(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        report("usage", self.produced, peak * (1 if sys.platform == "darwin" else 1024))

    async def limit_files(self, size):
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))
        report("limit_files")

    async def obey(self, name, *arguments):
        try:
            await getattr(self, name)(*arguments)
        except MidstreamError as error:
            report("error", arguments[0], type(error).__name__, str(error))


async def main(url, limits):
    commands = Commands(Hub(url, **json.loads(limits)))
    tasks = []
    report("ready")
    while line := await asyncio.to_thread(sys.stdin.readline):
        tasks.append(asyncio.create_task(commands.obey(*json.loads(line))))
    await commands.hub.close()
    await asyncio.gather(*tasks)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
