"""The hosts that a step of the log names. Every server here runs inside `support.internet`."""

import pytest

from sandbank import Network
from support import wait_until

FETCH = "curl -sk --max-time 20 https://{}/ >/dev/null"


@pytest.fixture(scope="module")
def server(lasting_internet, start_lasting_server):
    server = lasting_internet.start_sandbank(start_lasting_server)
    yield server
    server.stop()


@pytest.mark.parametrize("track", [True, False])
def test_each_step_names_the_hosts_of_its_own_time(server, track):
    with server.create(track=track, network=Network(allow=["pypi.test"])) as box:
        box.run(FETCH.format("pypi.test"))
        box.run("true")
        box.run(FETCH.format("npm.test"))
        hosts = [(entry.contacted, entry.refused) for entry in box.log()]
        assert hosts == [(["pypi.test"], []), ([], []), ([], ["npm.test"])]
        assert box.network().contacted == ["pypi.test"]
        box.start(FETCH.format("pypi.test") + "; sleep 1000")
        wait_until(lambda: box.log()[-1].contacted == ["pypi.test"], "a running step's hosts")
