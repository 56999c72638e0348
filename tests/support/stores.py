"""Fixtures that run one test against each store."""

import secrets

import pytest

from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


def _fresh_url(request):
    """A function that gives the URL of an empty store of the requested kind."""
    if request.param == "memory":
        return lambda: "memory://"
    if request.param == "sqlite":
        directory = request.getfixturevalue("tmp_path")
        return lambda: f"sqlite:///{directory}/{secrets.token_hex(4)}.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_server").url
        return lambda: f"{url}?schema=s{secrets.token_hex(4)}"
    server = request.getfixturevalue("redis_server")
    return lambda: f"{server.url}?prefix={secrets.token_hex(4)}"


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def new_store_url(request):
    return _fresh_url(request)


@pytest.fixture
def store_url(new_store_url):
    return new_store_url()


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def shared_store_url(request):
    return _fresh_url(request)()
