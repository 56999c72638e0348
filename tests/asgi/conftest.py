import pytest

from midstream.hub import Hub


@pytest.fixture
async def hub():
    async with Hub() as hub:
        yield hub
