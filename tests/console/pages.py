"""The console's page, as a user finds things on it."""

from urllib.parse import urlencode


async def open_stream(page, server, stream_id):
    await page.goto(f"{server.console_url}#{urlencode({'stream': stream_id})}")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def answer(page):
    return page.locator(".part .body")


def connection(page):
    return page.get_by_role("status")


def timeline(page):
    return page.get_by_role("region", name="Timeline")


def rows(page):
    return page.get_by_role("navigation").get_by_role("link")


def resumed_from(page):
    """A list that gets the Last-Event-ID of each request for updates from now on."""
    ids = []

    def note(request):
        if "/api/updates" in request.url:
            ids.append(request.headers.get("last-event-id"))

    page.on("request", note)
    return ids
