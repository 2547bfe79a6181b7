"""Giving a sandbox secrets, changing them, and where their values never are."""

import json

import pytest

from sandbank import AsyncSandbox, Network, Sandbox, Secret, errors
from support import wait_until
from support.cli import Cli
from support.data import sh
from support.keyed import BEARER, OTHER, SITE, holders

HELLO = f"curl -fsS {BEARER} {SITE}/hello"


@pytest.fixture
def cli(server, site, tmp_path):
    return Cli(server.env | {"API_KEY": site.key, "SECOND": "second-value"}, tmp_path)


def test_the_value_reaches_its_own_host_alone(box, site):
    about = box.info().secrets["API_KEY"]
    assert (sh(box, "echo -n $API_KEY"), about.hosts) == (about.placeholder, ["site.test"])
    assert sh(box, HELLO) == "hello"
    assert site.receives(box, OTHER) == about.placeholder
    echoed = json.loads(sh(box, f"curl -fsS {BEARER} {SITE}/echo"))
    assert echoed["authorization"] == f"Bearer {about.placeholder}"


def test_an_echo_is_found_however_json_or_a_url_escapes_it(server, site):
    forms = [
        r"hush+a/b\u0026c=",  # Go
        r"hush+a/b\u0026c\u003d",  # Gson
        r"hush\u002Ba/b\u0026c=",  # .NET
        r"hush+a\/b&c=",  # PHP
        "hush%2Ba%2Fb%26c%3D",
        "hush%2ba%2fb%26c%3d",
    ]
    (site.www / "forms").write_text("\n".join(forms))
    secrets = site.secrets | {"SIGNS": Secret("hush+a/b&c=", hosts=["site.test"])}
    with server.create(secrets=secrets) as box:
        placeholder = box.info().secrets["SIGNS"].placeholder
        assert sh(box, f"curl -fsS {BEARER} {SITE}/forms").split() == [placeholder] * len(forms)


def test_they_change_under_an_open_connection(box, site):
    script = """if True:
        import http.client, os, sys
        connection = http.client.HTTPSConnection("site.test", 9443)
        for line in sys.stdin:
            connection.request("GET", "/echo", headers={"x-key": os.environ["API_KEY"]})
            connection.getresponse().read()
            print(flush=True)
    """
    kept = {"KEPT": Secret("kept-value", hosts=["site.test"])}
    placeholder = box.update(secrets=kept).secrets["API_KEY"].placeholder
    client = box.start(["python3", "-c", script], stdin=True)
    with client.output() as output:
        for secret, expected in [
            (site.secrets["API_KEY"], site.key),
            (Secret("\ufeffsecond-value\r\n", hosts=[" Site.Test"]), "second-value"),
            (Secret("third-value", hosts=["other.test"]), placeholder),
            (Secret("fourth-value", hosts=["*.test"]), "fourth-value"),
            (None, placeholder),
        ]:
            box.update(secrets={"API_KEY": secret})
            client.send("\n")
            assert next(output).text == "\n"
            assert site.last_headers()["x-key"] == expected
    assert list(box.info().secrets) == ["KEPT"] and sh(box, "echo -n $API_KEY") == ""


async def test_a_first_secret_replaces_a_variable_of_a_running_sandbox(server, site):
    async with AsyncSandbox.create(env={"API_KEY": "plain"}, **server.access) as box:
        assert "/sys/sandbank" not in (await box.run("env")).stdout
        await box.update(secrets=site.secrets)
        assert (await box.run(HELLO)).stdout == "hello"
        await box.update(secrets={"API_KEY": None})
        env = (await box.run("env")).stdout
        assert "API_KEY" not in env and "/sys/sandbank" not in env


def test_a_secret_opens_nothing(server, site):
    with server.create(secrets=site.secrets, network=Network(allow=["other.test"])) as box:
        assert box.run(HELLO).exit_code != 0
        box.set_network(Network(allow=["site.test"]))
        assert sh(box, HELLO) == "hello"


def test_they_follow_a_fork_and_a_restart_but_no_snapshot(site, start_server):
    server = site.start_sandbank(start_server, env={"SANDBANK_LOG": "debug"})
    box = server.create(secrets=site.secrets)
    sh(box, f"echo -n $API_KEY >saved; curl -fsS {BEARER} {SITE}/echo >echoed; env >env")
    fork, snapshot = box.fork(), box.snapshot()
    box.update(secrets={"API_KEY": Secret("changed-value", hosts=["site.test"])})
    assert (site.receives(fork), site.receives(box)) == (site.key, "changed-value")
    fork.stop()
    fork.resume()
    assert sh(fork, HELLO) == "hello"
    assert (
        site.key not in f"{fork.info()} {fork.log()} {Sandbox.list(**server.access)} {site.secrets}"
    )
    server.kill()
    assert holders(server.log.parent, site.key) == []

    again = site.start_sandbank(start_server, data_dir=server.data_dir)
    assert sh(Sandbox.connect(fork.id, **again.access), HELLO) == "hello"
    from_the_file = f"API_KEY=$(cat saved); curl -fsSk {BEARER} {SITE}/hello"
    bare = again.create(snapshot=snapshot)
    assert bare.info().secrets == {} and "401" in bare.run(from_the_file).stderr
    assert sh(again.create(snapshot=snapshot, secrets=site.secrets), from_the_file) == "hello"

    again.stop()
    (server.data_dir / "secrets.key").unlink()
    keyless = site.start_sandbank(start_server, data_dir=server.data_dir)
    fork = Sandbox.connect(fork.id, **keyless.access)
    assert fork.info().secrets == {} and "set them again" in fork.info().warnings[0]
    assert fork.files.read("saved").startswith("sandbank-secret-")
    assert fork.update(secrets=site.secrets).warnings == [] and sh(fork, HELLO) == "hello"


def test_a_placeholder_is_of_no_use_to_another_tenant(box, server, site):
    placeholder = box.info().secrets["API_KEY"].placeholder
    own = {"OWN": Secret("own-value", hosts=["site.test"])}
    with server.tenant("stranger").create(secrets=own, env={"API_KEY": placeholder}) as other:
        assert site.receives(other) == placeholder
        authority = "cat /sys/sandbank/ca-extra.pem"
        assert sh(other, authority) != sh(box, authority)


def test_a_sandbox_with_secrets_takes_a_spare(site, start_server):
    server = site.start_sandbank(start_server)
    server.create().delete()
    spares = wait_until(lambda: list(server.data_dir.glob("sandboxes/spare-*")))

    def takes_a_spare():
        with server.create(secrets=site.secrets) as box:
            return any(box.id in spare.name for spare in spares) and sh(box, HELLO)

    assert wait_until(takes_a_spare) == "hello"


@pytest.mark.parametrize(
    ("name", "value", "hosts", "expected"),
    [
        ("KEY", "hush-one\nhush-two", ["site.test"], "KEY.*line break"),
        ("KEY", " \n", ["site.test"], "empty"),
        ("KEY", "hush" * 9000, ["site.test"], "32768 bytes"),
        ("KEY", "hush", [], "hosts"),
        ("KEY", "hush", ["https://site.test/v1"], "https://site.test/v1"),
        ("KEY", "hush", ["*"], "KEY"),
        ("KEY", "hush", ["11.0.0.2"], "11.0.0.2"),
        ("KEY=hush", "hush", ["site.test"], "its name"),
        ("", "hush", ["site.test"], "its name"),
    ],
    ids=lambda part: str(part)[:20],
)
def test_bad_secrets_are_refused_and_not_quoted(box, server, name, value, hosts, expected):
    secrets, before = {name: Secret(value, hosts=hosts)}, box.info()
    for call in [server.create, box.update]:
        with pytest.raises(errors.InvalidArgument, match=expected) as refusal:
            call(secrets=secrets, metadata={"changed": "yes"})
        assert "hush" not in str(refusal.value)
    assert box.info() == before


def test_a_value_in_the_wrong_place_is_not_quoted(box, server, site):
    for call in [
        lambda: server.create(secrets={"KEY": "hush"}),
        lambda: Secret("hush", hosts="site.test"),
        lambda: Secret(b"hush", hosts=["site.test"]),
        lambda: server.create(secrets=site.secrets, env={"API_KEY": "hush"}),
        lambda: box.update(env={"API_KEY": "hush"}),
    ]:
        with pytest.raises((TypeError, errors.InvalidArgument)) as refusal:
            call()
        assert "hush" not in str(refusal.value)


def test_the_http_api(server, site):
    def call(method, path, body):
        return server.call(method, f"/api/v1/sandboxes{path}", body)

    secret = {"value": site.key, "hosts": ["site.test"]}
    made = call("POST", "", {"secrets": {"API_KEY": secret}})
    with Sandbox.connect(made.json()["id"], **server.access) as box:
        assert site.key.encode() not in made.body and sh(box, HELLO) == "hello"
        for wrong in [site.key, secret | {"host": "a"}, {"value": site.key, "hosts": site.key}]:
            refusal = call("PATCH", f"/{box.id}", {"secrets": {"API_KEY": wrong}})
            assert refusal.status == 400 and site.key.encode() not in refusal.body
        assert call("PATCH", f"/{box.id}", {"secrets": {"API_KEY": None}}).json()["secrets"] == {}


def test_the_command_line(cli, server, site):
    assert cli.text("run", "--secret", "API_KEY@site.test", "--", "sh", "-c", HELLO) == "hello"
    hosts = ["--secret", "API_KEY@other.test,a.cdn.test", "--secret", "API_KEY@site.test"]
    with Sandbox.connect(cli.text("create", *hosts), **server.access) as box:
        assert site.receives(box) == site.receives(box, OTHER) == site.key
        cli("update", box.id, "--secret", "SECOND@site.test", "--unset-secret", "API_KEY")
        sh(box, f'curl -fsS -H "x-key: $SECOND$API_KEY" {SITE}/echo')
        assert site.last_headers()["x-key"] == "second-value"
        for argument, expected in [
            ("API_KEY", "write --secret like"),
            ("API_KEY=hush@site.test", "write --secret like"),
            ("MISSING@site.test", "MISSING is not set"),
            ("ghp_hush@site.test", "is not set"),
            ("API_KEY@", "API_KEY"),
        ]:
            said = cli("run", "--secret", argument, "true", status=125).stderr.decode()
            assert expected in said and "hush" not in said


def test_a_manifest_names_variables_and_never_holds_a_value(cli, site, tmp_path):
    def run(secrets, *options, status=0):
        (tmp_path / "box.toml").write_text(f"[secrets]\n{secrets}")
        return cli("run", "--manifest", "box.toml", *options, "sh", "-c", HELLO, status=status)

    assert run('API_KEY = ["site.test"]').stdout == b"hello"
    assert run('API_KEY = ["other.test"]', "--secret", "API_KEY@site.test").stdout == b"hello"
    run('API_KEY = { hosts = "site.test", env = "SECOND" }', status=22)
    assert site.last_headers()["authorization"] == "Bearer second-value"
    for secrets, expected in [
        ('API_KEY = "hush"', b"never from the file"),
        ('API_KEY = { value = "hush", hosts = ["site.test"] }', b"never from the file"),
        ('API_KEY = { env = "SECOND" }', b"`hosts` is missing"),
        ('MISSING = ["site.test"]', b"MISSING is not set"),
    ]:
        said = run(secrets, status=125).stderr
        assert expected in said and b"hush" not in said
