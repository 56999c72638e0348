"""The system's Chromium, driven by Playwright.

Import `page` into a conftest.py. It is asynchronous, since Playwright's blocking interface
would take over the thread's event loop.
"""

from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

from tests.support.environment import program

# Without these, Chromium calls its maker's servers.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@asynccontextmanager
async def chromium():
    """A headless browser, closed at the end of the block."""
    executable = program("chromium")
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        try:
            yield launched
        finally:
            await launched.close()


@pytest.fixture
async def page():
    """A page in a browser of its own."""
    async with chromium() as browser:
        yield await browser.new_page()
