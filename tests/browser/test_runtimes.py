"""The client against real servers, in Node, Chromium and Firefox."""

import secrets

import pytest

from tests.browser.site import WORDS
from tests.support.proxy import CLOSE, CUT, EARLY, IN_HEADERS, RESET, STALL
from tests.support.waiting import wait_until

HALF = len(WORDS) // 2
BEARER = {"headers": {"Authorization": "Bearer ada"}, "credentials": "omit"}
COOKIE = {"credentials": "include"}


class Chat:
    """Asks for one answer, by the middleware's route or a topic's."""

    def __init__(self, runtime, network, route):
        self.runtime = runtime
        self.site = network.site
        self.name = secrets.token_hex(4)
        self.path = f"api/{route}/{self.name}"
        in_page = runtime.name != "node"
        self.base = "" if in_page else f"{network.home.url}/prefix/"
        self.init = COOKIE if in_page else BEARER
        self.options = {}

    def start(self, suffix="", method="POST", **arguments):
        url = self.base + self.path
        options = self.options | ({"location": f"{url}/stream"} if "chats" in url else {})
        init = self.init | {"method": method, "body": "Why?" if method == "POST" else None}
        return self.runtime.start("read", url=url + suffix, init=init, options=options, **arguments)

    def read(self, *arguments, **more):
        return self.start(*arguments, **more)()

    def assert_whole(self, result):
        assert (result.get("error"), result["data"]) == (None, WORDS)
        assert (self.site.calls[self.name], self.ending()) == (1, ["finished"])

    def ending(self):
        return wait_until(lambda: self.site.endings[self.name])

    def release(self):
        self.site.released.add(self.name)


@pytest.fixture(autouse=True)
def _mended(network):
    yield
    for proxy in (network.home, network.abroad):
        proxy.faults, proxy.early, proxy.limit = (), (), None
        proxy.counts.clear()
        proxy.requests.clear()


@pytest.fixture(params=["words", "chats"], ids=["middleware", "topic"])
def chat(request, runtime, network):
    return Chat(runtime, network, request.param)


in_pages = pytest.mark.parametrize("runtime", ["chromium", "firefox"], indirect=True)


def cut_often(proxy):
    proxy.faults, proxy.after, proxy.limit = (CUT, RESET, CLOSE), (0, 300), 12


def test_cuts_at_any_byte_lose_and_repeat_nothing(chat, network):
    cut_often(network.home)
    result = chat.read()
    chat.assert_whole(result)
    assert network.home.counts.total() > 5


def test_a_silent_connection_is_given_up(runtime, network):
    network.home.faults, network.home.after, network.home.limit = (STALL,), (100, 300), 1
    chat = Chat(runtime, network, "words")
    chat.assert_whole(chat.read())
    assert network.home.counts[STALL] == 1


@pytest.mark.parametrize("fault", EARLY)
def test_a_cut_before_the_response_runs_the_route_once(chat, network, fault):
    network.home.early, network.home.limit = (fault,), 2
    chat.assert_whole(chat.read())
    assert network.home.counts[fault] == 2


@in_pages
def test_half_of_the_headers_never_pass_for_a_response(runtime, network):
    network.home.early = (IN_HEADERS,)
    for _ in range(6):
        network.home.limit = network.home.counts.total() + 1
        chat = Chat(runtime, network, "words")
        chat.assert_whole(chat.read())


def test_an_app_slower_than_its_gateway_is_asked_once(runtime, network):
    chat = Chat(runtime, network, "words")
    chat.base = f"{network.home.url}/impatient/"
    result = chat.start("?wait=headers")
    wait_until(lambda: network.home.methods["GET"] >= 2)
    chat.release()
    chat.assert_whole(result())


@pytest.mark.parametrize("then", ["abort", "close"])
def test_stopping_cancels_the_answer(chat, then):
    result = chat.read("?wait=words", count=HALF, then=then)
    assert result["data"] == WORDS[:HALF]
    assert result.get("error") == ("AbortError" if then == "abort" else None)
    assert chat.ending() == ["cancelled"]


def test_an_abort_before_the_headers_cancels_the_answer(runtime, network):
    chat = Chat(runtime, network, "words")
    result = chat.start("?wait=headers")
    wait_until(lambda: network.site.calls[chat.name])
    runtime.run("abort")
    assert result()["error"] == "AbortError"
    assert chat.ending() == ["cancelled"]


def test_a_second_reader_of_a_topic_resumes_and_cancels_nothing(runtime, network):
    chat = Chat(runtime, network, "chats")
    assert chat.read("/stream", "GET") == {"status": 204, "data": [], "reconnects": 0}
    chat.read("?wait=words", count=HALF, then="leave")
    assert chat.read("/stream", "GET", count=HALF, then="abort")["data"] == WORDS[:HALF]

    cut_often(network.home)
    result = chat.start("/stream", "GET")
    wait_until(network.home.counts.total)
    chat.release()
    chat.assert_whole(result())
    assert network.home.methods["DELETE"] == 0


def test_a_resume_does_not_look_like_an_event_source(runtime, network):
    chat = Chat(runtime, network, "words")
    headers = {"Accept": "text/event-stream", "Cache-Control": "no-cache"}
    chat.init = BEARER | {"headers": BEARER["headers"] | headers, "cache": "no-store"}
    cut_often(network.home)
    chat.assert_whole(chat.read())
    resumes = [seen for seen in network.home.requests if "midstream=" in seen.target]
    assert {seen.headers.get("cache-control") for seen in resumes} == {None}


@in_pages
@pytest.mark.parametrize("login", [COOKIE, BEARER], ids=["cookie", "bearer"])
@pytest.mark.parametrize("keys", [False, True], ids=["without keys", "with keys"])
def test_another_origin_is_resumed(chat, network, login, keys):
    chat.base, chat.init = f"{network.abroad.url}/", login
    chat.options = {"crossOriginKeys": keys}
    cut_often(network.abroad)
    chat.assert_whole(chat.read())
    assert network.abroad.counts.total() > 5
    assert any("idempotency-key" in seen.headers for seen in network.abroad.requests) == keys


@in_pages
@pytest.mark.parametrize("login", [COOKIE, BEARER], ids=["cookie", "bearer"])
def test_another_origin_is_cancelled(chat, network, login):
    chat.base, chat.init = f"{network.abroad.url}/", login
    chat.read("?wait=words", count=HALF, then="abort")
    assert chat.ending() == ["cancelled"]


@in_pages
def test_a_reload_cancels_nothing(runtime, network):
    chat = Chat(runtime, network, "chats")
    chat.start("?wait=words")
    wait_until(lambda: network.site.calls[chat.name])  # Or the GET could find no answer yet.
    chat.read("/stream", "GET", count=HALF, then="close")
    runtime.start("reload")
    assert chat.read("/stream", "GET", count=HALF, then="close")["data"] == WORDS[:HALF]
    chat.release()
    assert chat.ending() == ["finished"]
    assert any("desk=" in seen.target for seen in network.home.requests)
    assert network.home.methods["DELETE"] == 0


@in_pages
@pytest.mark.parametrize(("target", "type"), [("self", "online"), ("document", "visibilitychange")])
def test_the_return_of_the_network_or_the_tab_ends_a_wait(runtime, target, type):
    assert runtime.run("wake", target=target, type=type).startswith("data: back\n")
