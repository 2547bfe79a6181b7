"""Real clients use a secret with no set-up."""

import base64
import hashlib
import io
import json
import re
import subprocess
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from sandbank import Grant, Images
from support.data import member, sh, tar_of
from support.images import Image, busybox_layer, saved_by_old_docker
from support.keyed import BEARER, OTHER, SITE
from support.paths import TARGET

pytestmark = pytest.mark.without_root("subordinate", "single")

LOGIN = "https://me:$API_KEY@site.test:9443"
HELLO = f"curl -fsS {BEARER} {SITE}/hello"
PACKAGES = sysconfig.get_path("purelib")
SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
JAVA = """
class Get {
    public static void main(String[] urls) throws Exception {
        for (String url : urls) {
            var connection = new java.net.URL(url).openConnection();
            connection.setRequestProperty("Authorization", "Bearer " + System.getenv("API_KEY"));
            System.out.println(new String(connection.getInputStream().readAllBytes()));
        }
    }
}
"""


def certificates(text):
    return {"".join(body.split()) for body in re.findall(r"BEGIN CERTIFICATE-+([^-]+)", text)}


@pytest.fixture(scope="module")
def wheel(site):
    name, about = "pebble-1.0-py3-none-any.whl", "pebble-1.0.dist-info"
    with zipfile.ZipFile(site.www / name, "w") as archive:
        archive.writestr("pebble.py", "print('from the index')")
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: pebble\nVersion: 1.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{about}/RECORD", "")
    (site.www / "simple/pebble").mkdir(parents=True, exist_ok=True)
    (site.www / "simple/pebble/index.html").write_text(f'<a href="/{name}">{name}</a>')


@pytest.mark.needs_users
def test_curl_also_through_sudo(box):
    assert sh(box, f"{HELLO} && sudo {HELLO} && sudo -i {HELLO}") == "hello" * 3


def test_wget_keeps_the_systems_settings(server, site):
    with server.create(secrets=site.secrets, env={"SYSTEM_WGETRC": "/tmp/wgetrc"}) as box:
        box.files.write("/tmp/wgetrc", "user_agent = mine")
        assert (
            sh(box, f'wget -O- --header "Authorization: Bearer $API_KEY" {SITE}/hello') == "hello"
        )
        assert site.last_headers()["user-agent"] == "mine"


def test_git(box, site, tmp_path):
    script = f"""
        git init -q . && echo cloned >file && git add file
        git -c user.name=a -c user.email=a@git.test commit -qm first
        rm -rf {site.www}/repo.git && git clone -q --bare . {site.www}/repo.git
        git -C {site.www}/repo.git update-server-info
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    sh(box, f"git clone -q {LOGIN}/repo.git")
    assert sh(box, "cat repo/file") == "cloned\n"
    assert site.key not in box.files.read("repo/.git/config")


def test_pip(box, wheel):
    install = "python3 -m pip install --disable-pip-version-check --target ."
    sh(box, f"{install} --index-url {LOGIN}/simple pebble")
    assert sh(box, "python3 -m pebble") == "from the index\n"


@pytest.mark.needs_root
def test_uv(box, wheel):
    box.files.upload(Path(sysconfig.get_path("scripts"), "uv"), "/tmp/uv")
    install = "/tmp/uv pip install --no-python-downloads --target ."
    sh(box, f"{install} --index-url {LOGIN}/simple pebble")
    assert sh(box, "python3 -m pebble") == "from the index\n"


@pytest.mark.needs_root
def test_npm(box, site):
    about = {"name": "stone", "version": "1.0.0"}
    with tarfile.open(site.www / "stone.tgz", "w:gz") as archive:
        for name, text in {"package.json": json.dumps(about), "index.js": "console.log(1)"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    digest = base64.b64encode(hashlib.sha512((site.www / "stone.tgz").read_bytes()).digest())
    dist = {"tarball": f"{SITE}/stone.tgz", "integrity": f"sha512-{digest.decode()}"}
    listing = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about | {"dist": dist}}}
    (site.www / "stone").write_text(json.dumps(about | listing))
    box.files.write(".npmrc", f"registry={SITE}\n//site.test:9443/:_authToken=${{API_KEY}}\n")
    sh(box, f"npm config set cafile {SYSTEM_BUNDLE}")
    sh(box, "npm install --no-audit --no-update-notifier stone")
    assert sh(box, "node -e 'require(\"stone\")'") == "1\n"


@pytest.mark.needs_root
def test_java_keeps_its_options_and_the_sandboxs_own_authority(server, site):
    env = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1", "SSL_CERT_FILE": "/tmp/own.pem"}
    with server.create(secrets=site.secrets, env=env) as box:
        box.files.write("/tmp/own.pem", site.authority)
        box.files.write("Get.java", JAVA)
        done = box.run(f"java Get.java {SITE}/hello {OTHER}/echo")
        assert done.exit_code == 0 and done.stdout.startswith("hello\n{"), done.stderr
        assert "TieredStopAtLevel" in done.stderr
        listed = sh(box, "keytool -list -rfc -storepass changeit -keystore /sys/sandbank/*.jks")
        assert certificates(listed) == certificates(sh(box, "cat $SSL_CERT_FILE"))


@pytest.fixture
def box_with_clients(site, start_server):
    folders = {"/mnt/python": PACKAGES, "/mnt/node_modules": TARGET / "tools/openai/node_modules"}
    folders = {path: Path(folder).resolve() for path, folder in folders.items()}
    config = "".join(f'[[grants]]\npath = "{folder}"\n' for folder in folders.values())
    server = site.start_sandbank(start_server, config=config)
    return server.create(
        secrets={"OPENAI_API_KEY": site.secrets["API_KEY"]},
        grants=[Grant(folder, path) for path, folder in folders.items()],
        env={"PYTHONPATH": "/mnt/python", "OPENAI_BASE_URL": f"{SITE}/v1", "SITE": SITE},
    )


@pytest.mark.needs_root
def test_python_and_node_stream_with_openais_clients(box_with_clients):
    python = """if True:
        import os, ssl, urllib.request, httpx, openai, requests
        site = os.environ["SITE"]
        headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
        strict = ssl.create_default_context()
        strict.verify_flags |= ssl.VERIFY_X509_STRICT
        request = urllib.request.Request(f"{site}/hello", headers=headers)
        assert urllib.request.urlopen(request, context=strict).read() == b"hello"
        for library in [requests, httpx]:
            assert library.get(f"{site}/hello", headers=headers).text == "hello"
        stream = openai.OpenAI().chat.completions.create(model="any", messages=[], stream=True)
        print(next(stream).choices[0].delta.content, end="")
        requests.get(f"{site}/got-the-first-word")
        print(next(stream).choices[0].delta.content)
    """
    node = """
        const { OpenAI } = require("/mnt/node_modules/openai");
        (async () => {
            const request = { model: "any", messages: [], stream: true };
            let text = "";
            for await (const chunk of await new OpenAI().chat.completions.create(request)) {
                if (!text) await fetch(`${process.env.SITE}/got-the-first-word`);
                text += chunk.choices[0].delta.content;
            }
            console.log(text);
        })();
    """
    placeholder = box_with_clients.info().secrets["OPENAI_API_KEY"].placeholder
    for command in [["python3", "-c", python], ["node", "-e", node]]:
        done = box_with_clients.run(command)
        assert done.stdout == f"Your key is {placeholder}\n", done.stderr


@pytest.mark.needs_root
def test_what_was_trusted_stays_so_and_no_snapshot_changes(box, site):
    before, other = box.snapshot(), f"curl -fsS {OTHER}/echo"
    shown = sh(box, "cat /sys/sandbank/*.pem")
    assert certificates(shown) > certificates(Path(SYSTEM_BUNDLE).read_text()) != set()
    assert "PRIVATE" not in shown and box.run("sudo touch $SSL_CERT_FILE").exit_code != 0
    assert sh(box, HELLO) == "hello" and box.diff(before) == []
    assert box.run(other).exit_code == 60

    box.files.write("/tmp/own.pem", site.authority)
    assert box.run(other, env={"CURL_CA_BUNDLE": "/tmp/own.pem"}).exit_code == 0
    sh(box, f"sudo sh -c 'cat /tmp/own.pem >>{SYSTEM_BUNDLE}'")
    sh(box, f"{other} && {HELLO}")


@pytest.mark.needs_users
def test_an_image_with_no_bundle_of_its_own(server, site):
    libraries = re.findall(
        r"(/\S+) \(", subprocess.check_output(["ldd", "/usr/bin/curl"], text=True)
    )
    files = [
        member(path[1:], Path(path).read_bytes(), mode=0o755)
        for path in ["/usr/bin/curl", *libraries]
    ]
    variables = [f"SSL_CERT_FILE={SYSTEM_BUNDLE}", "API_KEY=of the image"]
    image = Image(busybox_layer(), tar_of(*files), how=None, Env=variables)
    Images(**server.access).import_archive(
        io.BytesIO(saved_by_old_docker("localhost/curl:1", image))
    )
    with server.create(image="localhost/curl:1", secrets=site.secrets) as box, box.fork() as fork:
        assert sh(fork, f"{HELLO} && sudo {HELLO}") == "hello" * 2
        shown = sh(box, "cat $SSL_CERT_FILE")
        assert certificates(shown) > certificates(Path(SYSTEM_BUNDLE).read_text())
