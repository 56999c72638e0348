import pytest

from tests.client.scripted import Driver
from tests.support.models import MockModel


@pytest.fixture(params=[False, True], ids=["sync", "async"], scope="session")
def drive(request):
    return Driver(asynchronous=request.param)


@pytest.fixture
def model():
    return MockModel()
