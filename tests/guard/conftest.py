import functools

import pytest


@pytest.fixture(scope="session")
def walkers(policies, tmp_path_factory):
    """The policy of each walk, by its name."""
    from robots import walker

    return functools.cache(lambda name: walker(name, tmp_path_factory.mktemp(name)))
