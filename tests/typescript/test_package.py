"""The npm package, installed from its tarball in another folder."""

import contextlib
import inspect
import json
import re
import shutil
import subprocess
import tarfile

import pytest

import sandbank
from sandbank import Sandbox, errors
from support import wait_until
from support.data import member, tar_of
from support.images import archive_of, layout, saying
from support.registry import Registry
from support.server import PROGRAM, clean_environment
from support.typescript import PACKAGE, TSC, WIRE_TYPES, wire_types

NODE = shutil.which("node")
ROUND_TRIP = """
import { randomBytes } from "node:crypto";
import { Sandbox } from "sandbank";
try {
  const [box] = await Promise.all([Sandbox.create(), Sandbox.list()]);
  const data = randomBytes(6e6);
  await box.files.write("f", data);
  console.log(data.equals(await box.files.read("f", { encoding: null })));
  await box.delete();
} catch (error) {
  console.log(String(error));
}
"""


@pytest.fixture
def node(node_project):
    """Runs a module. That it ends shows that nothing keeps the process alive."""

    def run(script, env=None):
        command = [NODE, "--input-type=module", "-e", script]
        return subprocess.check_output(command, cwd=node_project, env=env, text=True).strip()

    return run


def test_the_wire_types_are_those_of_the_server(server):
    assert wire_types(server).decode() == WIRE_TYPES.read_text(), "run scripts/wire-types"


def test_the_description_has_the_command_stream(server):
    description = server.call("GET", "/api/v1/openapi.json").json()
    frame = description["components"]["schemas"]["CommandFrame"]
    assert frame["properties"]["kind"]["enum"] == [1, 2, 3] and "big-endian" in frame["description"]
    for end, method in [("run", "post"), ("{command}/output", "get")]:
        route = description["paths"][f"/api/v1/sandboxes/{{sandbox}}/commands/{end}"][method]
        (content,) = route["responses"]["200"]["content"].values()
        assert content["schema"] == {"$ref": "#/components/schemas/CommandFrame"}


def test_the_tarball_is_whole_and_has_no_native_part(node_project):
    (tarball,) = node_project.glob("*.tgz")
    assert tarball.name == f"sandbank-{sandbank.__version__}.tgz"
    with tarfile.open(tarball) as tar:
        names = tar.getnames()
    assert {"package/README.md", "package/LICENSE"} <= set(names)
    assert [name for name in names if not re.search(r"\.(m?js|ts|json|md)$|LICENSE", name)] == []
    assert "resolved" not in json.dumps(json.loads((PACKAGE / "package-lock.json").read_text()))


def test_import_and_require_give_the_same_classes(node):
    script = """
    import { createRequire } from "node:module";
    import * as imported from "sandbank";
    const required = createRequire(`${process.cwd()}/`)("sandbank");
    console.log(Object.keys(required).every((name) => imported[name] === required[name]));
    """
    assert node(script) == "true"


def test_it_has_all_of_pythons_names(node):
    script = """
    import * as sdk from "sandbank";
    const own = (it) => (it ? [...Object.getOwnPropertyNames(it), ...own(it.__proto__)] : []);
    const members = ([name, it]) => [name, [...own(it), ...own(it.prototype)]];
    console.log(JSON.stringify(Object.fromEntries(Object.entries(sdk).map(members))));
    """
    found, missing = json.loads(node(script)), []
    for name in ("Sandbox", "Files", "Command", "Watch", "Store", "Images", "Volume", "Contexts"):
        for call, _ in inspect.getmembers(getattr(sandbank, name), inspect.isfunction):
            camel = re.sub("_(.)", lambda match: match[1].upper(), call)
            if not call.startswith("_") and camel not in found[name]:
                missing.append(f"{name}.{camel}")
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if issubclass(kind, errors.SandbankError) and name not in found["errors"]:
            missing.append(name)
    assert missing == []


def test_its_types_need_none_of_nodes(node_project):
    (node_project / "bare.cts").write_text("""
    import type { Command, FileReader } from "sandbank";
    export async function* read(command: Command, file: FileReader): AsyncGenerator<BlobPart> {
      for await (const { data } of command.output()) yield data;
      for await (const data of file) yield data;
      file.pipeThrough(new CompressionStream("gzip"));
    }
    """)
    options = {"strict": True, "noEmit": True, "module": "node16", "target": "es2022", "types": []}
    # As in a Next.js project, which lacks dom.asynciterable.
    options |= {"lib": ["es2022", "dom"], "skipDefaultLibCheck": True}
    config = {"compilerOptions": options, "files": ["bare.cts"]}
    (node_project / "bare.json").write_text(json.dumps(config))
    subprocess.run([TSC, "-p", "bare.json"], cwd=node_project, check=True)


@pytest.mark.parametrize("name", ["files", "commands", "proxied"])
def test_calls(node_project, server, name):
    subprocess.run([NODE, node_project / f"test/{name}.js"], env=server.env, check=True)


def test_builds(node_project, start_server):
    subprocess.run([NODE, node_project / "test/builds.js"], env=start_server().env, check=True)


def test_sandboxes(node_project, start_server, minio, tmp_path):
    (tmp_path / "image.tar").write_bytes(archive_of(layout({"one": saying("imported")})))
    (tmp_path / "registry").mkdir()
    with contextlib.closing(Registry(tmp_path / "registry")) as registry:
        variables = {
            "BUCKET": minio.name,
            "BUCKET_URL": minio.url,
            "BUCKET_KEY": minio.key,
            "BUCKET_SECRET": minio.secret,
            "IMAGE_ARCHIVE": str(tmp_path / "image.tar"),
            "IMAGE_NAME": registry.push("two:1", saying("pulled")),
        }
        env = start_server().env | variables
        subprocess.run([NODE, node_project / "test/sandboxes.js"], env=env, check=True)


def test_the_ai_sdk_example(node_project, server):
    before = Sandbox.list(**server.access)
    command = [NODE, "examples/ai-sdk.mjs"]
    output = subprocess.check_output(command, cwd=node_project, env=server.env, text=True)
    assert "removed /workspace/notes.txt" in output and "The notes say: buy pears" in output
    assert Sandbox.list(**server.access) == before


def test_with_no_url_it_starts_the_private_server(node, tmp_path):
    # Longer than the address of a socket can be.
    data = tmp_path / ("d" * 100)
    env = clean_environment(SANDBANK_DATA_DIR=data, PATH="/nowhere")
    assert re.match("Unavailable: .*install the sandbank command", node(ROUND_TRIP, env))
    assert "did not start (status 1)" in node(ROUND_TRIP, env | {"SANDBANK_PROGRAM": "/bin/false"})
    env["PATH"] = f"{PROGRAM.parent}:/usr/bin:/usr/sbin"
    try:
        assert node(ROUND_TRIP, env) == "true"
    finally:
        subprocess.run([PROGRAM, "shutdown"], env=env, check=True)
    wait_until(lambda: not (data / "sandbank.sock").exists(), "the server to end")


def test_tls_needs_a_trusted_certificate(node, start_server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", *request.split(), *options], check=True)
    server = start_server(config=f'[tls]\ncertificate = "{certificate}"\nkey = "{key}"')
    assert "SANDBANK_CA_FILE" in node(ROUND_TRIP, server.env)
    assert node(ROUND_TRIP, server.env | {"SANDBANK_CA_FILE": str(certificate)}) == "true"
    socket = f"unix://{server.data_dir}/sandbank.sock"
    assert node(ROUND_TRIP, server.env | {"SANDBANK_URL": socket}) == "true"


UNPACK = """
import * as fs from "node:fs";
import { unpack } from "./node_modules/sandbank/dist/folders/unpack.js";
const top = process.env.TOP;
for (const name of fs.readdirSync(`${top}/tars`).sort()) {
  let rest = fs.readFileSync(`${top}/tars/${name}`);
  const read = (most) => ([, rest] = [rest.subarray(0, most), rest.subarray(most)])[0];
  const tar = { read, report: () => ({ skipped: [] }) };
  const unpacking = unpack({ check() {} }, tar, `${top}/target`, () => false);
  console.log(await unpacking.catch((error) => error.code));
}
"""


def test_no_archive_writes_outside_a_downloads_target(node, tmp_path):
    for name in ("tars", "target", "outside"):
        (tmp_path / name).mkdir()
    kept = tmp_path / "outside/kept"
    kept.write_text("old")

    def link(name, target, kind=tarfile.SYMTYPE):
        return member(name, type=kind, linkname=str(target))

    out, folder = link("out", kept.parent), member("out", type=tarfile.DIRTYPE)
    archives = [
        ("unsafe_archive", [member("../../../outside/kept", b"new")]),
        ("unsafe_archive", [member(str(kept), b"new")]),
        ("unsafe_archive", [link(".", kept.parent)]),
        ("unsafe_archive", [out, member("out/kept", b"new")]),
        ("unsafe_archive", [out, link("hard", "out/kept", tarfile.LNKTYPE)]),
        ("unsafe_archive", [link("hard", kept, tarfile.LNKTYPE)]),
        ("EEXIST", [out, folder, member("out/kept", b"new")]),
        ("EEXIST", [folder, out, member("out/kept", b"new")]),
        ("EEXIST", [link("f", kept), member("f", b"new")]),
    ]
    for number, (_, members) in enumerate(archives):
        (tmp_path / f"tars/{number}").write_bytes(tar_of(*members))
    outcomes = node(UNPACK, clean_environment(TOP=tmp_path)).split()
    assert outcomes == [code for code, _ in archives]
    assert [*(tmp_path / "target").iterdir(), *kept.parent.iterdir()] == [kept]
    assert (kept.read_text(), kept.stat().st_nlink) == ("old", 1)


LARGE_FILE = """
import { Sandbox } from "sandbank";
const box = await Sandbox.create();
await box.run("truncate -s 512M f");
const before = process.resourceUsage().maxRSS;
await box.files.download("f", process.env.COPY);
await box.files.upload(process.env.COPY, "f");
console.log((process.resourceUsage().maxRSS - before) >> 10);
await box.delete();
"""


@pytest.mark.large
def test_memory_does_not_grow_with_a_file(node, server, tmp_path):
    assert int(node(LARGE_FILE, server.env | {"COPY": str(tmp_path / "copy")})) < 64
    (tmp_path / "copy").unlink()
