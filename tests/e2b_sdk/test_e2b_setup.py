"""Pointing E2B's SDKs at Sandbank: `sandbank env`, a domain with TLS, and the other releases."""

import contextlib
import os
import time

from support import CHECKOUT, clean_environment, wait_until
from support.cli import Cli
from support.e2b import E2b, evaluated
from support.host import is_served
from support.internet import Namespaces
from support.registry import make_certificate

SUPPORT = CHECKOUT / "tests/support"


def test_the_older_python_sdk(e2b, server):
    assert e2b.old_python(SUPPORT / "e2b_tour.py").endswith(f".localhost:{server.port}\n")


def test_the_javascript_sdk(e2b, server):
    assert e2b.javascript(SUPPORT / "e2b_tour.mjs").endswith(f".localhost:{server.port}\n")


def test_env_sets_every_url_and_keeps_any_key_text(start_server, tmp_path):
    server = start_server(key="it's$(exit)`x`\\'\";*")
    urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], server.url)
    wanted = urls | {"E2B_DOMAIN": f"localhost:{server.port}", "E2B_API_KEY": server.key}
    wanted["E2B_VALIDATE_API_KEY"] = "false"
    assert evaluated(server.env) == wanted
    vercel = evaluated(server.env, "--vercel")
    assert vercel["SANDBANK_VERCEL_URL"] == f"{server.url}/vercel"
    assert server.key not in vercel["VERCEL_TOKEN"]
    cli = Cli(server.env | {"E2B_DEBUG": "true"}, tmp_path)
    assert cli.json("env") == wanted | {"E2B_DEBUG": "false"}
    assert b"e2b_ and hex digits" in cli("env").stderr

    # With no URL, the server is found by its data folder, whose own key holds only on the socket.
    local = clean_environment(SANDBANK_DATA_DIR=server.data_dir)
    refused = Cli(local, tmp_path)("env", status=1)
    assert (refused.stdout, b"SANDBANK_API_KEY" in refused.stderr) == (b"", True)
    assert evaluated(local | {"SANDBANK_API_KEY": server.key}) == wanted


def test_env_gives_a_private_server_a_port_and_keeps_it_until_unset(tmp_path):
    (tmp_path / "config.toml").write_text('idle_exit = "200ms"')
    cli = Cli(clean_environment(SANDBANK_DATA_DIR=tmp_path), tmp_path)
    variables = evaluated(cli.env)
    try:
        assert variables["E2B_API_KEY"] == (tmp_path / "api-key").read_text().strip()
        assert "E2B_VALIDATE_API_KEY" not in variables
        # Only time can show that it stays.
        time.sleep(0.8)
        assert evaluated(cli.env) == variables
        script = "import {Sandbox} from 'e2b'; console.log(await (await Sandbox.create()).kill())"
        assert E2b(None, variables).javascript(script) == "true\n"
    finally:
        unset = cli.text("env", "--unset").split()
    assert unset[0] == "unset" and set(variables) <= set(unset)
    wait_until(lambda: not is_served(tmp_path))


def test_unset_takes_vercels_variables_only_if_env_set_them(server, tmp_path):
    assert "VERCEL_TOKEN" not in Cli(server.env, tmp_path).text("env", "--unset").split()
    exported = server.env | {"SANDBANK_VERCEL_URL": f"{server.url}/vercel"}
    assert "VERCEL_TOKEN" in Cli(exported, tmp_path).text("env", "--unset").split()


# Python's SDK reads /etc/hosts only once, so it takes over the sandbox that JavaScript's made.
BY_DOMAIN = {
    "javascript": """
import fs from "node:fs";
import { Sandbox } from "e2b";
const sbx = await Sandbox.create({ envs: { WORD: "hello" } });
fs.appendFileSync("/etc/hosts", `127.0.0.1 ${sbx.getHost(49983)} ${sbx.getHost(80)}\\n`);
process.stdout.write((await sbx.commands.run("echo $WORD")).stdout);
""",
    "python": """
import urllib.request
from e2b import Sandbox
with Sandbox.connect(Sandbox.list().next_items()[0].sandbox_id) as sbx:
    sbx.files.write("page", "hello")
    assert urllib.request.urlopen(sbx.download_url("page")).read() == b"hello"
    server = sbx.commands.run("python3 -um http.server 80", background=True)
    next(iter(server))
    print(urllib.request.urlopen(f"https://{sbx.get_host(80)}/page").read().decode())
""",
}


def test_with_tls_a_domain_is_all_that_the_sdks_need(start_server, tmp_path):
    certificate, key = make_certificate(tmp_path, "DNS:*.boxes.test")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost api.boxes.test\n")
    (tmp_path / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    with contextlib.closing(Namespaces()) as place:
        place.sh(f"""
            mount --bind {tmp_path}/hosts /etc/hosts
            mount --bind {tmp_path}/nsswitch.conf /etc/nsswitch.conf
            if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi
        """)
        config = f'[tls]\ncertificate = "{certificate}"\nkey = "{key}"'
        server = start_server(config=config, port=443, preexec_fn=place.enter)
        trust = dict.fromkeys(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"], certificate)
        e2b = E2b(server, {"E2B_DOMAIN": "boxes.test", "E2B_API_KEY": server.key})

        def enter():
            folder = os.getcwd()
            place.enter()
            os.chdir(folder)

        for sdk, script in BY_DOMAIN.items():
            assert getattr(e2b, sdk)(script, env=trust, preexec_fn=enter) == "hello\n"
