"""The console says of a stream what `midstream read` says, and so does its download."""

import httpx2
import pytest
from click.testing import CliRunner
from playwright.async_api import expect

from midstream.cli._read import read
from midstream.hub import Hub
from midstream.sse import decode
from tests.console.pages import answer, button, open_stream, rows
from tests.console.streams import STOP, artifact, asking, chat, status, write
from tests.hub.support import collect
from tests.support.models import FRAMES, WORDS, MockModel
from tests.support.serve import Serve
from tests.support.servers import serving

pytestmark = pytest.mark.asyncio(loop_scope="module")

SEARCH = {"type": "web_search_call", "id": "w1", "action": {"query": "rivers"}}
HOSTED = [
    {"type": "response.created", "response": {"id": "r1", "model": "m1"}},
    {"type": "response.output_item.done", "output_index": 0, "item": SEARCH},
    {"type": "response.completed", "response": {"id": "r1", "status": "completed"}},
]
AI_SDK = [{"type": "start"}, {"type": "text-delta", "id": "t", "delta": "Hi"}]
AG_UI = [
    {"type": "RUN_STARTED", "threadId": "t", "runId": "r"},
    {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": "Hi"},
    {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"},
]
# By id: the events, their kind, the verdict, and what the answer shows.
STREAMS = {
    "hosted": (HOSTED, None, "completed", ['{"query": "rivers"}']),
    "ai-sdk": ([*AI_SDK, {"type": "finish"}], "ai-sdk", "completed", ["Hi"]),
    "ag-ui": (AG_UI, None, "completed", ["Hi"]),
    "asking": ([status("INPUT_REQUIRED", "Who?")], "a2a:1.0", "completed", ["Who?"]),
    "failed-task": ([status("FAILED", "No")], "a2a:1.0", "failed", ["No"]),
    "rejected-task": ([status("REJECTED")], "a2a:1.0", "failed", []),
    "canceled-task": ([status("CANCELED")], "a2a:1.0", "failed", []),
    "aborted": ([*AI_SDK, {"type": "abort"}], "ai-sdk", "failed", ["Hi"]),
    "refused": ([{"error": {"message": "Overloaded"}}], None, "failed", []),
    "broken": ([chat("Hi"), {"error": {"message": "Overloaded"}}], None, "failed", ["Hi"]),
    "cut": ([chat("Hi")], None, "truncated", ["Hi"]),
    "unannounced": (AI_SDK, None, "truncated", ["Hi"]),
}


def read_file(path):
    """The exit status of `midstream read`, its output, and its words for a failure."""
    result = CliRunner().invoke(read, [str(path)])
    return result.exit_code, result.stdout, result.stderr.removeprefix("midstream: ").strip()


async def download(page):
    async with page.expect_download() as started:
        await button(page, "Download").click()
    saved = await started.value
    return saved.suggested_filename, await saved.path()


async def test_the_list_and_the_stream_have_reads_verdict(page, server, served_hub, tmp_path):
    for name, (events, kind, _, _) in STREAMS.items():
        await write(served_hub, events, name, kind=kind)
    await page.goto(server.console_url)
    for name, (_, _, verdict, texts) in STREAMS.items():
        stored, _ = await collect(served_hub.events(name))
        (tmp_path / name).write_text("".join(f"data: {data}\n\n" for data in stored))
        exit_status, _, words = read_file(tmp_path / name)
        assert (exit_status == 0) == (verdict == "completed"), name

        row = page.locator(f'.row[href="#stream={name}"]')
        await expect(row.locator(".state")).to_have_text(verdict)
        await expect(row).to_contain_text(words.partition(": ")[2])
        await row.click()
        await expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        await expect(answer(page)).to_have_text(texts)
        await expect(page.locator(".verdict")).to_have_text(words)
        await expect(page.locator(".about .state")).to_have_text(verdict)


async def test_a_relayed_answer_that_broke_off_shows_its_path_cause_and_error(page):
    with serving(MockModel(fail_after=3)) as upstream, Serve("--upstream", upstream) as relay:
        async with httpx2.AsyncClient() as client:
            await client.post(f"{relay.url}/v1/chat/completions", json={"stream": True})
        await page.goto(relay.console_url)
        await expect(rows(page).locator(".title")).to_have_text("/v1/chat/completions")
        await expect(rows(page).locator(".state")).to_have_text("truncated")
        await expect(rows(page)).to_contain_text("the upstream closed the connection")
        await rows(page).click()
        await expect(page.locator(".verdict span")).to_contain_text(
            ["truncated: the stream stopped", "Cause: the upstream closed the connection"]
        )
        await page.get_by_role("tab", name="Events").click()
        await expect(page.locator(".events li")).to_have_count(4)
        await expect(page.locator(".events li").last).to_contain_text("stream_failed")
        await page.goto("about:blank")


async def test_downloads_have_their_own_names_and_a_partial_one_fails(page, server, served_hub):
    words = [*(chat(f"{n} ") for n in range(30)), STOP]
    whole = await write(served_hub, words)
    async with Hub(server.store, max_stream_bytes=2000) as small:
        await write(small, words, "../a b", singly=True)

    await open_stream(page, server, whole)
    name, path = await download(page)
    assert (name[:12], name[-5:], read_file(path)[0]) == (f"{whole[:11]}-", "Z.sse", 0)
    await rows(page).first.click()
    await expect(page.get_by_text("are no longer kept")).to_be_visible()
    name, path = await download(page)
    assert (name[:4], name[-12:], read_file(path)[0]) == ("a-b-", "-partial.sse", 1)


def payloads(path):
    return list(decode(FRAMES[path](WORDS * 3)))


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        *((payloads(path), None) for path in FRAMES),
        ([*AI_SDK, *AI_SDK[1:] * 60, {"type": "finish"}], "ai-sdk"),
        ([AG_UI[0], *[AG_UI[1]] * 60, AG_UI[2]], None),
        ([*[artifact("a", {"text": "Hi"}, append=True)] * 60, status("COMPLETED")], "a2a:1.0"),
    ],
)
async def test_a_recording_of_any_kind_says_that_it_lacks_its_beginning(events, kind, tmp_path):
    async with Hub(max_stream_bytes=2000) as hub, asking(hub) as client:
        await write(hub, events, "a", singly=True, kind=kind)
        (tmp_path / "a").write_bytes((await client.get("api/recording?id=a")).content)
    exit_status, text, words = read_file(tmp_path / "a")
    assert exit_status == 1
    assert "the stream failed: This recording lacks its beginning" in words
    assert text.strip()
