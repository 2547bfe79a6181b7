"""A build's commands and downloads follow its rules."""

import hashlib

import pytest

from sandbank import Network, errors
from support.builds import Project, load_base
from support.data import member, tar_of
from support.internet import BEYOND_PROXY, PRIVATE, PROXY

ONLY_SITE = Network(allow=["site.test"])


def serve(internet, start_server, more=""):
    config = f'[network]\nca_file = "{internet.certificate}"\n{more}'
    return load_base(internet.start_sandbank(start_server, config=config))


@pytest.fixture(scope="module")
def server(lasting_internet, start_lasting_server):
    server = serve(lasting_internet, start_lasting_server)
    yield server
    server.stop()


@pytest.fixture
def project(server, internet, tmp_path):
    return Project(server, tmp_path)


def test_commands_follow_the_rules_and_the_image_does_not_keep_them(project, server):
    fetch = "FROM host\nRUN {} curl -fsS http://{}/hello >/got\n"
    project.build(fetch.format("", "site.test"), network=ONLY_SITE)
    assert project.sh("cat /got; curl -fsS http://other.test/hello") == "hellohello"
    project.build(fetch.format("", "other.test"))
    for flag, network in [("", ONLY_SITE), ("", False), ("--network=none", None)]:
        with pytest.raises(errors.BuildFailed, match="curl"):
            project.build(fetch.format(flag, "other.test"), network=network)


def test_add_fetches_urls(project, internet):
    (internet.www / "a.tar").write_bytes(tar_of(member("inside", b"1")))
    checksum = hashlib.sha256(b"hello").hexdigest()
    dockerfile = f"""
        FROM busybox:1
        ADD --checksum=sha256:{checksum} https://site.test/hello /out/
        ADD https://site.test:8443/redirect?to=http://other.test/hello /out/named
        ADD http://site.test/a.tar /out/
        ADD --unpack http://site.test/a.tar /out/
    """
    project.build(dockerfile)
    assert project.files("/out") == ["a.tar", "hello", "inside", "named"]
    (internet.www / "a.tar").write_bytes(tar_of(member("inside", b"2")))
    project.build()
    assert project.log.count("cached\n") == 2
    said = project.sh("cat /out/hello /out/named /out/inside; stat -c %a /out/hello", user="root")
    assert said == "hellohello2600"


@pytest.mark.parametrize(
    ("source", "network", "cause"),
    [
        ("http://site.test/hello", False, "refuses site.test"),
        ("http://site.test:8080/redirect?to=http://other.test/hello", ONLY_SITE, "refuses other"),
        ("http://private.test/hello", None, "private"),
        (f"http://{PRIVATE}/hello", None, "private"),
        ("http://site.test/none", None, "404"),
        (f"--checksum=sha256:{'0' * 64} http://site.test/hello", None, "sha256|checksum"),
    ],
)
def test_add_fetches_nothing_that_a_command_could_not(project, source, network, cause):
    with pytest.raises(errors.BuildFailed, match=f"cannot fetch .*({cause})"):
        project.build(f"FROM busybox:1\nADD {source} /\n", network=network)


def test_add_goes_through_the_outbound_proxy(internet, start_server, tmp_path):
    project = Project(serve(internet, start_server, f'proxy = "{PROXY}"'), tmp_path)
    lines = [f"ADD {scheme}://{BEYOND_PROXY}/hello /{scheme}\n" for scheme in ["http", "https"]]
    project.build("FROM busybox:1\n" + "".join(lines))
    assert project.sh("cat /http /https", user="root") == "hellohello"
    assert len(internet.proxied()) == 2
