import pytest

from gemkiln import Appliance
from tests.support.serving import KEY, plain_client, running


@pytest.fixture(scope="session")
def starter():
    """The address of a server with the starter and a key."""
    with running(Appliance("starter", context=2048, slots=2), key=KEY) as address:
        yield address


@pytest.fixture(scope="session")
def http(starter):
    with plain_client(starter) as client:
        client.headers["Authorization"] = f"Bearer {KEY}"
        yield client
