from types import SimpleNamespace

import pytest

from tests.stock_clients.stage import HEARTBEAT, Source, Stage
from tests.support.proxy import CLOSE, CUT, FaultyProxy
from tests.support.serve import Serve
from tests.support.servers import serving


@pytest.fixture(scope="package")
def servers():
    """The middleware, a proxy that cuts its responses, and a relay before the same app."""
    stage, upstream = Stage(), Source()
    with (
        serving(stage) as url,
        FaultyProxy(url, faults=(CUT, CLOSE), after=(300, 1500)) as proxy,
        serving(upstream) as upstream_url,
        Serve("--upstream", upstream_url, "--heartbeat", HEARTBEAT, "--allow-origin", url) as relay,
    ):
        yield SimpleNamespace(
            stage=stage, url=url, cutting_url=proxy.url, upstream=upstream, relay_url=relay.url
        )
