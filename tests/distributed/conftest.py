import pytest
from world import World


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """Gives the world of a size and back end, which is started again only if a test broke it."""
    started = {}

    def get(size, backend="gloo"):
        key = size, backend
        if key in started and not started[key].is_alive():
            started.pop(key).close()
        if key not in started:
            started[key] = World(size, tmp_path_factory.mktemp("world"), backend)
        return started[key]

    yield get
    for world in started.values():
        world.close()


@pytest.fixture(params=[2, 4], ids="{}-ranks".format)
def world(request, worlds):
    return worlds(request.param)
