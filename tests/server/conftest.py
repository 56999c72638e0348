import pytest

from tests.server.scripted import Scripted
from tests.support.browser import page  # noqa: F401
from tests.support.serve import Serve


@pytest.fixture(scope="session")
def _shared_upstream():
    with Scripted() as upstream:
        yield upstream


@pytest.fixture
def upstream(_shared_upstream):
    """The upstream of `relay`. A request that the test did not take fails it."""
    yield _shared_upstream
    calls = _shared_upstream.calls
    assert [calls.get().requestline for _ in range(calls.qsize())] == []


@pytest.fixture(scope="session")
def relay(_shared_upstream):
    """A relay with the default settings, but for a quick heartbeat."""
    with Serve("--upstream", _shared_upstream.url, "--heartbeat", 0.2) as server:
        yield server
