import pytest

from midstream.hub import Hub


@pytest.fixture
async def hub(store_url):
    async with Hub(store_url) as hub:
        yield hub
