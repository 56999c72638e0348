"""What the chat's tests play on: a model that they pace, two workers, and the tabs of two pages."""

import asyncio
import json
import os
import sqlite3
import sys
from contextlib import ExitStack, closing

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tests.support.environment import ROOT
from tests.support.models import WORDS as AWKWARD_WORDS
from tests.support.models import chat_frames
from tests.support.servers import free_port, is_listening, running
from tests.support.waiting import eventually, wait_until

QUESTION = "Where do <b>rivers</b> go?"
WORDS = ["<img src=x> ", *(f"{number}{word}" for number, word in enumerate(AWKWARD_WORDS))]
WHOLE = "".join(WORDS)
BEGINNING = "".join(WORDS[:3])
PASSWORD = "a long password"


class PacedModel:
    """Sends `beginning`, which has the first three of `WORDS`, and `ending` after `finish`.

    The workers also call it at the moments `saving` and `saved`, and wait while that is in `held`.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.prompts = []
        self.abandoned = []
        self.held = set()
        self.reached = set()
        frames = chat_frames(WORDS)
        self.beginning, self.ending = frames[:4], frames[4:]
        self._finishing = []

    def finish(self):
        self._finishing.append(True)

    async def __call__(self, scope, receive, send):
        if scope["method"] == "POST":
            self.prompts.append((await Request(scope, receive).json())["messages"])
            answer = self._answer(self._finishing, self.abandoned)
            response = StreamingResponse(answer, media_type="text/event-stream")
        else:
            self.reached.add(moment := scope["path"][1:])
            await eventually(lambda: moment not in self.held, timeout=60)
            response = Response()
        await response(scope, receive, send)

    async def _answer(self, finishing, abandoned):
        yield b"".join(self.beginning)
        try:
            await eventually(lambda: finishing, timeout=100)
        except asyncio.CancelledError:
            abandoned.append(True)
            raise
        for frame in self.ending:
            yield frame
            await asyncio.sleep(0.002)


class Workers(ExitStack):
    """Two processes of tests/chat/worker.py on one folder. `hub` has their hub's options."""

    def __init__(self, folder, upstream, **hub):
        super().__init__()
        self.folder = folder
        self._variables = {"CHAT_DATA": str(folder), "UPSTREAM": upstream, "HUB": json.dumps(hub)}
        self._ports = [free_port(), free_port()]
        self._processes = {}
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]

    def start(self):
        """Starts those that are not running."""
        for port in self._ports:
            if port not in self._processes:
                options = [
                    "--port",
                    port,
                    "--log-level",
                    "warning",
                    "--timeout-graceful-shutdown",
                    1,
                ]
                command = [sys.executable, "-m", "uvicorn", "tests.chat.worker:app", *options]
                process = running(command, cwd=ROOT, env=os.environ | self._variables)
                self._processes[port] = self.enter_context(process)
        wait_until(lambda: all(map(is_listening, self._ports)), timeout=90)

    def kill_first(self):
        process = self._processes.pop(self._ports[0])
        process.kill()
        process.wait(20)  # Until then its port accepts connections, and drops them.

    def saved(self, chat):
        """From the file, since asking the app would make it save what `on_end` has not."""
        return self._select("question, answer, state", chat)

    def stream_id(self, chat):
        return self._select("stream_id", chat)[-1][0]

    def _select(self, columns, chat):
        with closing(sqlite3.connect(self.folder / "chat.db")) as database:
            sql = f"SELECT {columns} FROM turns WHERE chat = ? ORDER BY number"
            return database.execute(sql, [chat]).fetchall()


class Tab:
    """A tab that shows the example's page, or the one with `useChat`."""

    LAYOUTS = (
        ("example", "/", ".question, .answer:not(:empty)", "li:last-child .note"),
        ("useChat", "/react", ".user, .assistant:not(:empty)", "[role=status]"),
    )

    def __init__(self, page, layout):
        self.page = page
        self.kind, self.path, *self._selectors = layout
        self.box = page.get_by_label("Question")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def ask(self, question=QUESTION):
        await self.box.fill(question)
        await self.button("Send").click()

    async def read(self):
        """The messages' texts, and how the last one stands."""
        return await self.page.evaluate(
            """([messages, note]) => {
                const stop = [...document.querySelectorAll("button")].find(
                    (button) => button.textContent === "Stop" && !button.hidden && !button.disabled
                );
                return [
                    [...document.querySelectorAll(messages)].map((node) => node.textContent),
                    stop ? "running" : (document.querySelector(note)?.textContent.trim() ?? ""),
                ];
            }""",
            self._selectors,
        )

    async def shows(self, *texts, note=""):
        """Waits for exactly these messages, and for "running", no note, or one with these words."""
        seen = None

        async def matches():
            nonlocal seen
            seen = await self.read()
            return seen[0] == list(texts) and (note in seen[1] if note else not seen[1])

        try:
            await eventually(matches, timeout=30)
        except TimeoutError:
            raise AssertionError(f"expected {texts} and {note!r}, and saw {seen}") from None


class Scene:
    """One conversation of one user, reached through a proxy that takes the workers in turn."""

    def __init__(self, browser, proxy, workers, model, cookies, layout):
        self.proxy, self.workers, self.model = proxy, workers, model
        self.chat = os.urandom(8).hex()
        self.devices = []
        self.page_errors = []
        self._browser, self._cookies, self._layout = browser, cookies, layout

    @property
    def url(self):
        return f"{self.proxy.url}/chats/{self.chat}"

    async def next_chat(self, tab):
        """Starts afresh in the same tab, which costs much less than a new one.

        The tab must show messages, since their going tells that the page has switched.
        """
        self.chat = os.urandom(8).hex()
        self.model.reset()
        await tab.page.goto(f"{tab.path}#{self.chat}")
        await tab.shows()

    async def device(self, cookies=None, **options):
        """A browser with cookies of its own, which by default are the user's."""
        device = await self._browser.new_context(base_url=self.proxy.url, **options)
        await device.add_cookies(self._cookies if cookies is None else cookies)
        self.devices.append(device)
        return device

    async def tab(self, device=None):
        device = device or (self.devices[0] if self.devices else await self.device())
        tab = Tab(await device.new_page(), self._layout)
        tab.page.on("pageerror", lambda error: self.page_errors.append(error))
        await tab.page.goto(f"{tab.path}#{self.chat}")
        return tab

    async def tab_in_mid_answer(self, device=None):
        tab = await self.tab(device)
        await tab.ask()
        await tab.shows(QUESTION, BEGINNING, note="running")
        return tab

    async def saves(self, *turns):
        """Waits for exactly these turns, each of which the model was asked for once."""
        await eventually(lambda: all(row[2] != "running" for row in self.workers.saved(self.chat)))
        assert self.workers.saved(self.chat) == list(turns)
        assert len(self.model.prompts) == len(turns)
