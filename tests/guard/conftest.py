import functools
from contextlib import ExitStack

import pytest

from td3_serve import Client, Runner
from td3_serve.server import Server


@pytest.fixture(params=["runner", "client"])
def make(request):
    with ExitStack() as stack:

        def client(policy, *fallback, **options):
            server = stack.enter_context(Server(policy, "tcp://127.0.0.1:0"))
            return stack.enter_context(Client(server.urls[0], 30, *fallback, **options))

        yield client if request.param == "client" else Runner


@pytest.fixture(scope="session")
def walkers(policies, tmp_path_factory):
    """The policy of each walk, by its name."""
    from robots import walker

    return functools.cache(lambda name: walker(name, tmp_path_factory.mktemp(name)))
