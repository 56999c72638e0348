"""The system's Chromium, driven by Playwright, and any browser that only has to open a page.

Import `page` into a conftest.py. It is asynchronous, since Playwright's blocking interface
would take over the thread's event loop.
"""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest
from playwright.async_api import async_playwright

from tests.support.environment import program
from tests.support.servers import running

# Without these, Chromium calls its maker's servers.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The same for Firefox, which then resolves no name at all.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "browser.startup.homepage_override.mstone": "ignore",
}
_NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def _chromium():
    """Its headless shell is the same engine without a browser's windows, and far cheaper."""
    return shutil.which("chromium-headless-shell") or program("chromium")


@contextmanager
def showing(browser, url, profile):
    """Runs "chromium" or "firefox" headless on one page, which has to report by itself."""
    if browser == "firefox":
        lines = (f'user_pref("{name}", {json.dumps(to)});\n' for name, to in _PREFERENCES.items())
        (profile / "user.js").write_text("".join(lines))
        command = [program("firefox-esr"), "--no-remote", "--profile", profile]
    else:
        options = ["--no-sandbox", "--remote-debugging-port=0", f"--user-data-dir={profile}"]
        command = [_chromium(), *_FLAGS, _NO_NAMES, *options]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running([*command, "--headless", url], start_new_session=True, **quiet) as process:
        try:
            yield
        finally:
            # Debian's program is a script, whose end would leave the browser running.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@asynccontextmanager
async def chromium():
    """A headless browser, closed at the end of the block."""
    executable = _chromium()
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        try:
            yield launched
        finally:
            await launched.close()


async def hold_gets(target, url):
    """Delays each `GET` of `url` by a page or a context until the event that it returns is set."""
    due = asyncio.Event()

    async def hold(route):
        if route.request.method == "GET":
            await due.wait()
        await route.continue_()

    await target.route(url, hold)
    return due


@pytest.fixture
async def page():
    """A page in a browser of its own."""
    async with chromium() as browser:
        yield await browser.new_page()
