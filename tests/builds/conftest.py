import pytest

from support.builds import Project, load_base


@pytest.fixture(scope="package")
def server(start_lasting_server):
    return load_base(start_lasting_server())


@pytest.fixture
def project(server, tmp_path):
    yield Project(server, tmp_path / "context")
    assert server.call("GET", "/api/v1/sandboxes").json() == []
