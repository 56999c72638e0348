"""A hub under many short-lived event loops keeps nothing of those that are gone."""

import asyncio
import gc
import os
import threading

import pytest

from midstream.hub import Hub
from midstream.hub.interface import Session
from tests.support.waiting import wait_until


def run_and_close(work):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(work)
    loop.close()


def held():
    gc.collect()
    sessions = sum(type(each) is Session for each in gc.get_objects())
    return len(os.listdir("/dev/fd")), threading.active_count(), sessions


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # asyncpg's, of a loop that closed under it
@pytest.mark.parametrize("run", [asyncio.run, run_and_close])
def test_nothing_is_left_and_nothing_is_logged(store_url, run, caplog):
    hub = Hub(store_url)
    stream_id = asyncio.run(hub.reserve())
    before = held()
    caplog.clear()

    for _ in range(10):
        run(hub.status(stream_id))
    asyncio.run(hub.status(stream_id))

    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert caplog.messages == []
