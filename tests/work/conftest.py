import pytest

from support.desk import desk_of


@pytest.fixture
def desk(server_user):
    with desk_of(server_user) as desk:
        yield desk
