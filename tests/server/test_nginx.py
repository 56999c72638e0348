"""Behind real nginx, with its default buffering."""

from http.client import IncompleteRead
from types import SimpleNamespace

import pytest

from tests.server.scripted import CHUNKED, Asking
from tests.server.streams import outcome
from tests.support.nginx import running_nginx

SERVER = """
proxy_read_timeout 2s;
location /default/ {{
    proxy_pass {relay}/;
}}
location /documented/ {{
    proxy_pass {relay}/;
    proxy_http_version 1.1;
    proxy_set_header Connection "";
    proxy_set_header Host $http_host;
}}
"""


@pytest.fixture
def nginx(relay, tmp_path):
    with running_nginx(tmp_path, SERVER.format(relay=relay.url)) as (port, _):
        yield SimpleNamespace(port=port)


def test_tokens_arrive_one_by_one_and_a_long_silence_survives(nginx, upstream):
    streams = []
    for path in ("/default/v1/chat", "/documented/v1/chat"):
        asking = Asking(nginx, path, method="POST", body=b"{}")
        call = upstream.call().stream()
        for token in (b"data: 0\n\n", b"data: 1\n\n"):
            call.send(token)
            asking.until(token.strip())
        streams.append((path, asking, call))
    assert not call.is_closed_within(3)
    for path, asking, call in streams:
        call.send(b"data: 2\n\n").end()
        assert outcome(asking.body()) == (["0", "1", "2"], None)
        resumed = Asking(nginx, f"{path}{asking.location[1:]}&after=1")
        assert outcome(resumed.body()) == (["2"], None)


def test_a_cut_answer_stays_cut_although_nginx_speaks_http_1_0(nginx, upstream):
    asking = Asking(nginx, "/default/v1/lines")
    call = upstream.call().start(CHUNKED, "X-Accel-Buffering: no").send(b"{}\n")
    asking.until(b"\n")
    call.drop()
    with pytest.raises(IncompleteRead):
        asking.body()
