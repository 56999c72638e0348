import gc
import os

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.stores"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Each new HTTP client would spend 30 ms on loading these, and only pip leaves this machine.
if certificates := os.environ.pop("SSL_CERT_FILE", None):
    os.environ.setdefault("PIP_CERT", certificates)


def pytest_collection_finish():
    # Or every full collection walks through all the SDKs, and stalls a test for a second.
    gc.freeze()
