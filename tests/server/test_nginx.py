"""Behind real nginx, with its default buffering."""

from types import SimpleNamespace

import pytest

from tests.server.scripted import Asking
from tests.server.streams import outcome
from tests.support.environment import program
from tests.support.servers import free_port, running

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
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
    }}
}}
"""


@pytest.fixture
def nginx(relay, tmp_path):
    port = free_port()
    (tmp_path / "nginx.conf").write_text(CONFIG.format(port=port, relay=relay.url))
    with running([program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], port):
        yield SimpleNamespace(port=port)


def test_tokens_arrive_one_by_one_and_a_long_silence_survives(nginx, upstream):
    streams = []
    for path in ("/default/v1/chat", "/documented/v1/chat"):
        asking = Asking(nginx, path, method="POST", body=b"{}")
        call = upstream.call().stream()
        for token in (b"data: 0\n\n", b"data: 1\n\n"):
            call.send(token)
            asking.until(token)
        streams.append((path, asking, call))
    assert not call.is_closed_within(3)
    for path, asking, call in streams:
        call.send(b"data: 2\n\n").end()
        assert outcome(asking.body()) == (["0", "1", "2"], None)
        resumed = Asking(nginx, f"{path}{asking.location[1:]}&after=1")
        assert outcome(resumed.body()) == (["2"], None)
