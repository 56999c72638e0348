"""One model, one pair of workers and one browser for all the chat's tests."""

from pathlib import Path

import httpx2
import pytest
import pytest_asyncio

from tests.chat.stage import PASSWORD, PacedModel, Scene, Tab, Workers
from tests.support.browser import chromium
from tests.support.node import bundle
from tests.support.proxy import FaultyProxy
from tests.support.servers import serving


@pytest.fixture(scope="package")
def stage(tmp_path_factory):
    model = PacedModel()
    with (
        serving(model, lifespan="off") as upstream,
        Workers(tmp_path_factory.mktemp("chat"), upstream, heartbeat=0.5, lease=3) as workers,
    ):
        workers.start()
        yield model, workers


@pytest.fixture
def model(stage):
    yield stage[0]
    stage[0].finish()
    stage[0].reset()


@pytest.fixture
def workers(stage):
    stage[1].start()
    return stage[1]


@pytest.fixture(scope="package")
def cookies(stage):
    url = stage[1].urls[1]
    response = httpx2.post(f"{url}/users", json={"name": "first", "password": PASSWORD})
    return [{"name": name, "value": value, "url": url} for name, value in response.cookies.items()]


@pytest.fixture(scope="package")
def react_bundle(stage):
    text = bundle(Path(__file__).with_name("page.jsx"))
    (stage[1].folder / "bundle.js").write_text(text, encoding="utf-8")


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browser():
    async with chromium() as launched:
        yield launched


@pytest.fixture(params=Tab.LAYOUTS, ids=lambda layout: layout[0])
def layout(request):
    if request.param[0] == "useChat":
        request.getfixturevalue("react_bundle")
    return request.param


@pytest_asyncio.fixture(loop_scope="session")
async def scene(browser, workers, model, cookies, layout):
    with FaultyProxy(*workers.urls, faults=()) as proxy:
        scene = Scene(browser, proxy, workers, model, cookies, layout)
        yield scene
        for device in scene.devices:
            await device.close()
    assert scene.page_errors == []
