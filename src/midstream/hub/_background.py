"""The event loop on which a process runs its blocking callers' work, and how they wait for it.

The loop has a daemon thread, begun on first use. When the interpreter exits, the hubs that are
open on it are closed, which ends their streams and runs each `on_end`.

A forked child begins a loop of its own. It shares the parent's sockets and selector, so closing
any of the old loop's objects, as a finalizer would, could cut the parent off from its store. They
are therefore kept, and never touched.
"""

import asyncio
import atexit
import inspect
import os
import queue
import socket
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from midstream.hub._session import close_sessions, keep, resolved

T = TypeVar("T")
# What a thread of ours enters before it runs the app's code, and leaves when it is done.
Around: TypeAlias = Callable[[], AbstractContextManager[object]]
# Calls a plain function in some thread other than the loop's.
Elsewhere: TypeAlias = Callable[[Callable[[], object]], Awaitable[object]]


class _Loop(asyncio.SelectorEventLoop):
    """Can still connect to a store by name once the main thread has ended.

    asyncio looks names up in a pool, which by then takes no work.
    """

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        return await in_new_thread(partial(socket.getaddrinfo, host, port, **options))


class Background:
    """One process's loop. `background()` gives it."""

    def __init__(self) -> None:
        self.loop = _Loop()
        self.is_inherited = False
        self._tasks: set[asyncio.Future[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="midstream loop", daemon=True)
        self._thread.start()
        # The last to register is called first. The first finalizer registers them all, and they
        # may close what the streams still need, such as sockets.
        weakref.finalize(self, int)
        atexit.register(self._close_hubs)

    def check(self) -> None:
        """Raise where waiting for the loop would never end."""
        if self.is_inherited:
            raise RuntimeError("a writer or reader of a SyncHub cannot be used after a fork")
        if threading.current_thread() is self._thread:
            raise RuntimeError("async code that a SyncHub runs cannot make blocking calls to one")
        if sys.is_finalizing():
            raise RuntimeError("a SyncHub cannot be used once the interpreter has shut down")

    async def relay(self, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        """Read a generator of this loop from another. None of its items may be `None`."""
        try:
            while True:
                taking = asyncio.run_coroutine_threadsafe(_take(items), self.loop)
                if (item := await asyncio.wrap_future(taking)) is None:
                    return
                yield item
        finally:
            self.release(items)

    def release(self, items: AsyncGenerator[Any, None]) -> None:
        """Close a generator of this loop. It never waits, so a finalizer may call it."""

        async def close() -> None:
            with suppress(RuntimeError):  # it is running, in a task that has been cancelled
                await items.aclose()

        if not self.is_inherited:
            self.loop.call_soon_threadsafe(lambda: keep(self._tasks, close()))

    def _close_hubs(self) -> None:
        if not self.is_inherited:
            Caller().run(close_sessions())

    def _run(self) -> None:
        while True:
            # asyncio lets these out of a task, which would stop every other stream.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


async def _take(items: AsyncGenerator[T, None]) -> T | None:
    return await anext(items, None)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.first_steps: set[Callable[[], None]] = set()


@contextmanager
def before_each_call(step: Callable[[], None]) -> Generator[None, None, None]:
    """Within the block, this thread takes `step` whenever it is about to give the loop work."""
    steps = _this_thread.first_steps
    steps.add(step)
    try:
        yield
    finally:
        steps.discard(step)


_this_thread = _ThreadState()
_current: Background | None = None
_inherited: list[Background] = []
_starting = threading.Lock()


def background() -> Background:
    global _current
    with _starting:
        _current = _current or Background()
        return _current


def _after_fork() -> None:
    global _current, _starting
    if _current is not None:
        _current.is_inherited = True
        _inherited.append(_current)
    _current, _starting = None, threading.Lock()
    _this_thread.first_steps.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Errand(Generic[T]):
    """A plain function that a coroutine has some thread run, with its context variables."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._context = copy_context()
        self._outcome: Future[tuple[T] | Exception] = Future()

    def run(self) -> None:
        """Call the function, unless that has been done or nobody waits for it any more."""
        outcome = self._outcome
        if outcome.running() or outcome.done() or not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result((self._context.run(self._function),))
        except BaseException as error:
            outcome.set_result(for_the_loop(error))
            if not isinstance(error, Exception):
                raise

    def spawn(self) -> "Errand[T]":
        # Not in a pool, which takes no work once the interpreter has begun to exit.
        threading.Thread(target=self.run, name="midstream call", daemon=True).start()
        return self

    async def result(self) -> T:
        outcome = await asyncio.wrap_future(self._outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome[0]


async def in_new_thread(function: Callable[[], T], around: Around = nullcontext) -> T:
    def run() -> T:
        with around():
            return function()

    return await Errand(run).spawn().result()


def off_the_loop(
    function: Callable[..., object] | None, elsewhere: Elsewhere
) -> Callable[..., Awaitable[object]] | None:
    """An app's callback as one that a loop can await. Only a coroutine runs on the loop itself."""
    if function is None or inspect.iscoroutinefunction(function):
        return function

    async def callback(*arguments: object) -> object:
        return await resolved(await elsewhere(partial(function, *arguments)))

    return callback


def for_the_loop(error: BaseException) -> Exception:
    """A thread's exception, as one that a task can raise without stopping its loop."""
    if isinstance(error, Exception):
        return error
    substitute = RuntimeError(f"a thread was stopped by {type(error).__name__}")
    substitute.__cause__ = error
    return substitute


class Caller:
    """A thread that waits for the background loop, and meanwhile runs plain functions for it.

    So a callback meets the caller's own thread, with its database connection and transaction.
    """

    def __init__(self) -> None:
        self.background = background()
        # The loop alone sets these. `None` in the inbox says that the work is done.
        self._inbox: queue.SimpleQueue[Errand[Any] | None] | None = None
        self._errand: Errand[Any] | None = None

    def run(
        self, work: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]] | None = None
    ) -> T:
        """Wait for a coroutine.

        If the wait is interrupted, as by Ctrl-C, the work is cancelled and waited for. If it had
        already succeeded, `undo` gets the result that the caller will never see.
        """
        inbox: queue.SimpleQueue[Errand[Any] | None] = queue.SimpleQueue()
        tasks: list[asyncio.Task[T]] = []

        def begin() -> None:
            self._inbox = inbox
            tasks.append(asyncio.create_task(work))
            tasks[0].add_done_callback(finish)

        def finish(_: object) -> None:
            self._inbox = self._errand = None
            inbox.put(None)

        try:
            self.background.check()
        except RuntimeError:
            work.close()
            raise
        try:
            for step in tuple(_this_thread.first_steps):
                step()
            self.background.loop.call_soon_threadsafe(begin)
            while errand := inbox.get():
                errand.run()
        except BaseException:
            if not self.background.is_inherited:
                Caller().run(self._give_up(tasks, undo))
            raise
        return tasks[0].result()

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function in the caller's thread if that is waiting, and else in a new one."""
        errand = Errand(function)
        if self._inbox is None:
            errand.spawn()
        else:
            self._errand = errand
            self._inbox.put(errand)
        return await errand.result()

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        """The items, none of which is `None`. Closing or dropping this closes `items`."""
        try:
            while (item := self.run(_take(items))) is not None:
                yield item
        finally:
            self.background.release(items)

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Generator[T, None, None]:
        """`with` for a manager that swallows nothing. No interruption keeps it from being left."""
        stack = AsyncExitStack()

        async def leave(error: BaseException | None) -> None:
            kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
            await asyncio.shield(stack.__aexit__(kind, error, traceback))

        failure = None
        try:
            yield self.run(stack.enter_async_context(manager))
        except BaseException as error:
            failure = error
            raise
        finally:
            if not self.background.is_inherited:
                self.run(leave(failure))

    async def _give_up(
        self, tasks: list[asyncio.Task[T]], undo: Callable[[T], Awaitable[object]] | None
    ) -> None:
        errand, self._inbox = self._errand, None
        for task in tasks:
            task.cancel()
            await asyncio.wait([task])
            with suppress(Exception, asyncio.CancelledError):
                result = task.result()
                if undo is not None:
                    await undo(result)
        if errand is not None:
            errand.spawn()  # an `on_end` outlives the work, and must not be lost
