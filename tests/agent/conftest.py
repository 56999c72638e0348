import pytest

from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from tests.agent.wire import Caller
from tests.support.agents import BINDINGS, Desk, agent_app
from tests.support.servers import serving


@pytest.fixture(scope="package")
def shared_desk(tmp_path_factory):
    return Desk(tmp_path_factory.mktemp("desk"))


@pytest.fixture(scope="package")
def url(shared_desk):
    """One agent for the tests that need nothing special of it."""
    with serving(ResumableAgent(agent_app(shared_desk), Hub("memory://"))) as url:
        yield url


@pytest.fixture
def gate(shared_desk):
    """A step at which the shared agent waits, until the test calls `gate.open()`."""
    gate = shared_desk.new_gate()
    yield gate
    gate.open()


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path / "desk")


@pytest.fixture(params=BINDINGS)
def binding(request):
    return request.param


@pytest.fixture
def caller(url, binding):
    return Caller(url, binding)
