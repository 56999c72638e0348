import uuid

import pytest

from midstream.hub import SyncHub
from tests.support.models import MockModel
from tests.support.servers import serving


@pytest.fixture
def hub():
    with SyncHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def served_model():
    model = MockModel()
    with serving(model) as url:
        yield model, f"{url}/v1"


@pytest.fixture
def model(served_model):
    """The model behind the examples, as good as new."""
    model, _ = served_model
    model.__init__()
    return model


@pytest.fixture
def chat():
    return f"/chats/{uuid.uuid4()}"
