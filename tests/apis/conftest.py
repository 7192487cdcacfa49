import pytest

from tests.support.scripted import route_scripted, serve_scripted


@pytest.fixture(scope="package")
def fronts():
    flags = {"api_key": "sesame", "allowed_origins": "http://localhost:3000"}
    with serve_scripted(**flags) as server, route_scripted(server, **flags) as router:
        for front in (server, router):
            front.http.headers["x-api-key"] = "sesame"
        yield {"server": server, "router": router}


@pytest.fixture
def server(fronts):
    fronts["server"].engine.reset()
    return fronts["server"]


@pytest.fixture(params=["server", "router"])
def front(request, fronts, server):
    """The server, and then a router before it."""
    return fronts[request.param]


@pytest.fixture
def engine(server):
    return server.engine
