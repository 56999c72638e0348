import pytest

from tests.client.scripted import Driver


@pytest.fixture(params=[False, True], ids=["sync", "async"], scope="session")
def drive(request):
    return Driver(asynchronous=request.param)
