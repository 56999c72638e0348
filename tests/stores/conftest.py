import secrets

import pytest

from tests.support.redis import RedisServer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "streams.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def schema():
    """A name for a PostgreSQL schema of the test's own."""
    return f"s{secrets.token_hex(4)}"


@pytest.fixture
def server(tmp_path):
    """A Redis server of the test's own."""
    with RedisServer(tmp_path) as running:
        yield running
