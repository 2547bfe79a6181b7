"""Traffic to E2B's sandboxes, and their network settings. `test_network.py` tries the way out."""

import pytest
from e2b import ALL_TRAFFIC, SandboxException, SandboxState

from support import CHECKOUT
from support.registry import make_certificate

TOKEN = "e2b-traffic-access-token"
PORT = 8000


@pytest.fixture
def serve(native):
    def serve(sbx, *files):
        box = native(sbx)
        for file in [CHECKOUT / "tests/support/echo_headers.py", *files]:
            box.files.upload(file, file.name)
        command = ["python3", "-S", "echo_headers.py", str(PORT), *(file.name for file in files)]
        with box.start(command).output() as output:
            assert next(output).text == "\n"
        return sbx

    return serve


@pytest.fixture
def get(e2b):
    def get(sbx, headers=None, port=PORT):
        return e2b.request("GET", "/", None, {"Host": sbx.get_host(port), **(headers or {})})

    return get


def test_ports_are_public_and_failures_are_e2bs(sbx, serve, get, e2b, native):
    serve(sbx)
    assert f"host: {sbx.get_host(PORT)}\r\n".encode() in get(sbx).body
    by_headers = {"E2b-Sandbox-Id": sbx.sandbox_id, "E2b-Sandbox-Port": PORT}
    assert e2b.request("GET", "/", None, by_headers).body.startswith(b"get / http/1.1")
    assert get(sbx, port=81).json() == {
        "code": 502,
        "message": "The sandbox is running but port is not open",
        "sandboxId": sbx.sandbox_id,
        "port": 81,
    }
    assert not native(sbx).port(PORT, public=False).public
    assert (get(sbx).status, get(sbx, port=81).status) == (403, 502)
    native(sbx).port(PORT, public=True)
    for end in [sbx.pause, sbx.kill]:
        end()
        reply = get(sbx)
        assert (reply.status, reply.json()["message"]) == (502, "The sandbox was not found")
    browser = by_headers | {"E2b-Sandbox-Id": "<script>", "User-Agent": "Mozilla/5.0"}
    page = e2b.request("GET", "/", None, browser).body
    assert b"Sandbox Not Found" in page and b"&lt;script>" in page


def test_private_traffic_needs_the_token_and_only_then_resumes(make_sbx, serve, get, native):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sbx = serve(make_sbx(network={"allow_public_traffic": False}, lifecycle=lifecycle))
    with sbx.fork()[0] as fork:
        sbx.pause()
        for headers, fault in [({}, "is missing"), ({TOKEN: fork.traffic_access_token}, "invalid")]:
            reply = get(sbx, headers)
            assert reply.status == 403 and reply.json()["message"].endswith(fault)
        assert get(fork).status == 403
    assert sbx.get_info().state == SandboxState.PAUSED
    reply = get(sbx, {TOKEN: sbx.traffic_access_token})
    assert reply.status == 200 and sbx.traffic_access_token.encode() not in reply.body
    assert sbx.get_info().state == SandboxState.RUNNING
    assert get(sbx, {"sandbank-token": native(sbx).port(PORT).token}).status == 200


def test_a_native_sandboxs_ports_stay_private(sbx, box, get):
    connected = type(sbx).connect(box.id)
    assert get(connected).status == 401
    assert get(connected, {TOKEN: connected.traffic_access_token}).status == 502


def test_a_host_can_be_masked_and_a_port_can_speak_tls(make_sbx, serve, get, tmp_path):
    network = {"mask_request_host": "app.test:${PORT}", "https_ports": [PORT]}
    sbx = serve(make_sbx(network=network), *make_certificate(tmp_path))
    seen = get(sbx).body.decode()
    assert f"\nhost: app.test:{PORT}\r" in seen and f"-host: {sbx.get_host(PORT)}\r" in seen
    assert sbx.get_info().network == network | {"allow_public_traffic": True}


def test_an_update_replaces_the_rules_and_they_read_back_as_given(make_sbx, native):
    network = {"allow_out": ["203.0.113.0/25"], "deny_out": ["203.0.113.7/24"]}
    sbx = make_sbx(network=network, allow_internet_access=True)
    info = sbx.get_info()
    assert info.network == network | {"allow_public_traffic": True} and info.allow_internet_access
    assert native(sbx).network().deny == ["203.0.113.128/25"]
    sbx.update_network({"allow_out": ["*.example.test"], "deny_out": [ALL_TRAFFIC]})
    assert (native(sbx).network().allow, native(sbx).network().deny) == (["*.example.test"], [])
    with pytest.raises(SandboxException, match=r"400: .*a/b"):
        sbx.update_network({"allow_out": ["a/b"], "deny_out": [ALL_TRAFFIC]})
    assert sbx.get_info().network["allow_out"] == ["*.example.test"]
    sbx.update_network({})
    assert native(sbx).network().allow is None and "allow_out" not in sbx.get_info().network


@pytest.mark.parametrize(
    ("network", "complaint"),
    [
        ({"deny_out": ["example.test"]}, "invalid denied CIDR example.test"),
        ({"allow_out": ["example.test"]}, "ALL_TRAFFIC"),
        ({"deny_out": ["203.0.113.1"] * 4097}, "4096"),
        ({"mask_request_host": "-https://a"}, "mask request host"),
        ({"mask_request_host": "a\r\nb: c"}, "mask request host"),
        ({"https_ports": [49983]}, "httpsPorts"),
        ({"rules": {"*": [{"transform": {"headers": {"a": "b"}}}]}}, "network.rules"),
        ({"egress_proxy": {"address": "example.test:1080"}}, "egressProxy"),
        ({"dns_servers": ["203.0.113.1"]}, "dnsServers"),
        ({"expose_localhost_ports": False}, "exposeLocalhostPorts"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make_sbx, network, complaint):
    with pytest.raises(SandboxException, match=f"400: .*{complaint}"):
        make_sbx(network=network)
