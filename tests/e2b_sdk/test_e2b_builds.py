"""Builds of templates, through E2B's SDKs."""

import asyncio
import contextlib
import os
import re
import uuid
from urllib.parse import urlsplit

import pytest
from e2b import (
    AsyncTemplate,
    BuildException,
    BuildInfo,
    Sandbox,
    SandboxException,
    Template,
    wait_for_file,
    wait_for_port,
    wait_for_url,
)

from sandbank import Images
from support import wait_until
from support.data import member, tar_of
from support.e2b import E2b, listed
from support.images import Image, busybox_layer
from support.registry import CREDENTIALS, HTPASSWD, Registry

pytestmark = pytest.mark.usefixtures("e2b")


@pytest.fixture(scope="module")
def busybox(registry):
    """It has no bash, and settings that E2B does not take from an image."""
    settings = {"User": "4242", "WorkingDir": "/srv", "Env": ["FROM_IMAGE=kept"]}
    return registry.push("e2b/busybox:1", Image(busybox_layer(), **settings))


def build(template, name, **options):
    """Gives the log's lines."""
    lines = []
    Template.build(template, name, on_build_logs=lambda it: lines.append(it.message), **options)
    return lines


def out(sbx, script, **options):
    return sbx.commands.run(script, **options).stdout.strip()


def ended(build):
    def status():
        found = Template.get_build_status(build)
        return found.status in ("ready", "error") and found

    return wait_until(status, "the build to end")


@pytest.mark.without_root("subordinate", "single")
def test_steps_run_as_user_in_its_home_and_their_settings_stay(name, make_sbx):
    template = (
        Template()
        .from_base_image()
        .run_cmd(["whoami >who", "touch /code/made", "echo 'said so' >&2", "shopt -q login_shell"])
        .set_envs({"APP": "my app", "JSON": '{"a": "\\n\'"}', "DEPLOY_TOKEN": "hush"})
        .set_envs({"DATA": "$HOME/${APP}", "MORE": "$PATH"})
        .run_cmd('test "$DEPLOY_TOKEN" = $(echo aHVzaA== | base64 -d)')
        .set_workdir("/home/user/$APP")
        .set_workdir("src")
        .make_dir("made")
    )
    log = build(template, name)
    assert "said so" in log and "[6/7] WORKDIR src" in log and "hush" not in "".join(log)
    sbx = make_sbx(name)
    assert sbx.get_info().template_id == name
    assert out(sbx, "cat ~/who; pwd; ls") == "user\n/home/user/my app/src\nmade"
    assert out(sbx, "printenv JSON DATA") == '{"a": "\\n\'"}\n/home/user/my app'
    assert "/usr/bin" in out(sbx, "echo $MORE") and out(sbx, "echo $DEPLOY_TOKEN") == ""
    child = build(Template().from_template(name), f"{name}-2")
    assert "the base did not keep DEPLOY_TOKEN; set it again" in child


def test_an_image_gets_e2bs_defaults_and_any_user_that_is_named(busybox, name, make_sbx):
    template = Template().from_image(busybox).run_cmd("pwd >/tmp/root", user="root")
    build(template.run_cmd("echo $(whoami) $PWD $FROM_IMAGE >note"), name)
    script = "cat note /tmp/root; whoami; touch /code/a; sudo whoami"
    assert out(make_sbx(name), script) == "user /home/user kept\n/root\nuser\nroot"

    for base in [Template().from_image(busybox), Template().from_template("base")]:
        build(base.set_user("ann").run_cmd("touch hers"), f"{name}-2")
        assert out(make_sbx(f"{name}-2"), "pwd; stat -c %U hers") == "/home/ann\nann"


def test_copies_keep_e2bs_rules_and_are_sent_once(tmp_path, name, make_sbx):
    for path in ["app/main.py", "app/lib/deep.py", "app/notes.txt", "app/.secret", "run it.sh"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(path)
    (tmp_path / ".dockerignore").write_text("**/.secret\n")
    (tmp_path / "link").symlink_to("app/main.py")

    def template(**options):
        return (
            Template(tmp_path)
            .from_base_image()
            .copy("app", "whole", **options)
            .copy("app/**/*.py", "/code/python")
            .copy(["run it.sh"], "/code/bin/", user="root", mode=0o750, gzip=False)
            .copy("link", "kept")
            .copy("link", "followed", resolve_symlinks=True)
            .copy(".", "/code/all")
        )

    assert "Uploaded 'app'" in build(template(), name)
    sbx = make_sbx(name)
    assert out(sbx, "find whole /code/python -type f | sort").split() == [
        "/code/python/lib/deep.py",
        "/code/python/main.py",
        "whole/lib/deep.py",
        "whole/main.py",
        "whole/notes.txt",
    ]
    owners = out(sbx, "stat -c '%U:%G %a' /code/bin/* /code/python/main.py")
    assert owners == "root:root 750\nuser:user 644"
    assert out(sbx, "readlink kept; cat followed") == "app/main.py\napp/main.py"
    assert out(sbx, "ls -A /code/all").split("\n") == [".dockerignore", "app", "link", "run it.sh"]

    assert not [line for line in build(template(), name) if line.startswith("Uploaded")]
    assert "Uploaded 'app'" in build(template(force_upload=True), name)
    (tmp_path / "app/notes.txt").write_text("newer")
    build(template(), name)
    assert make_sbx(name).files.read("whole/notes.txt") == "newer"


def test_steps_are_cached_unless_that_is_skipped(name, make_sbx):
    def numbers(*, skips_second=False, **options):
        draw = f"cat /proc/sys/kernel/random/uuid >>drawn # {name}"
        template = Template().from_base_image().run_cmd(draw)
        build((template.skip_cache() if skips_second else template).run_cmd(draw), name, **options)
        return make_sbx(name).files.read("drawn").split()

    first = numbers()
    assert numbers() == first
    assert [one in first for one in numbers(skips_second=True)] == [True, False]
    assert not set(numbers(skip_cache=True)) & set(first)


def test_a_dockerfile_builds_with_the_async_sdk(busybox, tmp_path, name, make_sbx):
    (tmp_path / "note").write_text("copied\n")
    dockerfile = f"""FROM {busybox}
ARG PLACE=/app
WORKDIR $PLACE
COPY --chmod=600 note .
RUN <<END
whoami >>note
END
"""
    template = AsyncTemplate(tmp_path).from_dockerfile(dockerfile)
    asyncio.run(AsyncTemplate.build(template, name))
    assert out(make_sbx(name), "whoami; pwd; sudo cat note") == "user\n/app\ncopied\nroot"


def test_what_sandbank_built_serves_as_an_image(busybox, tmp_path, server, name, make_sbx):
    stages = (
        f"FROM {busybox} AS first\nRUN id -u >/tmp/id\nFROM {busybox}\nCOPY --from=first /tmp/id /"
    )
    (tmp_path / "Dockerfile").write_text(stages)
    Images(**server.access).build(tmp_path, f"{name}-image")
    build(Template().from_image(f"{name}-image").run_cmd("cp /id ."), name)
    assert make_sbx(name).files.read("/home/user/id") == "4242\n"


def test_a_failure_names_its_step_and_leaves_the_last_good_build(name, make_sbx):
    build(Template().from_base_image().run_cmd("echo good >note"), name)
    template = Template().from_base_image().run_cmd("echo bad >note")
    template.run_cmd("seq 250; echo the cause; exit 3")
    lines = []
    with pytest.raises(BuildException, match=r"(?s)'seq 250.* 3.*the cause") as failure:
        Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message))
    assert "seq 250" in str(failure.traceback[-1].statement)
    assert [line for line in lines if line.isdigit()] == [str(count + 1) for count in range(250)]
    assert make_sbx(name).files.read("note") == "good\n"
    assert [it.status for it in listed(Template.list_builds(name))] == ["error", "ready"]

    for template, step, cause in [
        (Template().from_template("absent"), "base", "template 'absent' not found"),
        (Template().from_base_image().run_cmd("id", user="nobody-here"), "1", "nobody-here"),
        (Template().from_base_image().set_user("a b"), "1", "not an account's name"),
    ]:
        reason = ended(Template.build_in_background(template, f"{name}-2")).reason
        assert reason.step == step and cause in reason.message and reason.log_entries
    assert not Template.exists(f"{name}-2")


def test_the_snapshot_of_a_failure_has_no_credential(name, server):
    template = Template().from_base_image().set_envs({"DEPLOY_TOKEN": "hush", "PLAIN": "kept"})
    with pytest.raises(BuildException, match="has 4") as failure:
        Template.build(template.run_cmd("echo has ${#DEPLOY_TOKEN}; false"), name)
    with server.create(snapshot=re.search(r"sn[0-9a-f]{16}", str(failure.value))[0]) as box:
        assert box.run("echo $PLAIN $DEPLOY_TOKEN").stdout == "kept\n"


def test_tags_and_build_ids_choose_among_builds(name, make_sbx):
    def built(text, as_name, **options):
        template = Template().from_base_image().run_cmd(f"printf {text} >note")
        return Template.build(template, as_name, **options)

    def tags():
        return {tag.tag: tag.build_id for tag in Template.get_tags(name)}

    one = built("one", f"{name}:v1", tags=["stable", "V1"], cpu_count=1, memory_mb=256)
    assert one.tags == ["v1", "stable"] and tags() == dict.fromkeys(one.tags, one.build_id)
    with pytest.raises(SandboxException, match="404"):
        make_sbx(name)
    two = built("two", name, tags=["default", "v1"])
    assert Template.assign_tags(f"{name}:stable", "old").build_id == one.build_id
    Template.remove_tags(name, "stable")
    assert tags() == {"default": two.build_id, "v1": two.build_id, "old": one.build_id}
    builds = [(it.build_id, it.tags) for it in listed(Template.list_builds(name))]
    assert builds == [(two.build_id, ["default", "v1"]), (one.build_id, ["old"])]
    assert Template.alias_exists(name) and Template.exists(f"{name}:old")

    assert make_sbx(f"{name}:v1").files.read("note") == "two"
    for sbx in [make_sbx(f"{name}:old"), make_sbx(f"{name}:{one.build_id}")]:
        assert out(sbx, "cat note; nproc; cat /sys/fs/cgroup/memory.max") == f"one1\n{256 << 20}"
    info = make_sbx(f"{name}:old", memory_mb=512).get_info()
    assert (info.cpu_count, info.memory_mb) == (1, 512)
    assert Template.delete(name) and not Template.exists(name)


def test_the_start_command_is_a_service_that_each_create_waits_for(busybox, name, make_sbx, native):
    template = Template().from_image(busybox).set_envs({"API_KEY": "hush"})
    start = "sleep 0.3; echo $API_KEY $(whoami) >index.html; echo serving; httpd -f -p 8000"
    assert "serving" in build(template.set_start_cmd(start, wait_for_port(8000)), name)
    build(Template().from_template(name).set_user("root").set_workdir("/"), f"{name}-2")
    child = Template().from_template(name).run_cmd('test -n "$API_KEY"')
    build(child.set_start_cmd(start, wait_for_port(8000)), f"{name}-4")
    for sbx in [make_sbx(name), make_sbx(f"{name}-2"), make_sbx(f"{name}-4")]:
        assert out(sbx, "wget -qO- http://127.0.0.1:8000; echo $API_KEY") == "hush user"
        assert native(sbx).services()["start"].state == "ready"

    for final, cause in [
        (template.set_start_cmd("echo no such luck; exit 4", wait_for_file("x")), "such luck"),
        (Template().from_image(busybox).set_start_cmd("true", wait_for_url("x")), "needs curl"),
        (Template().from_image(busybox).set_ready_cmd("echo not yet; false"), "not yet"),
    ]:
        reason = ended(Template.build_in_background(final, f"{name}-3")).reason
        assert reason.step == "finalize" and cause in reason.message
    assert not Template.exists(f"{name}-3")


def test_a_private_image_needs_its_login(registry, tmp_path, server, name, make_sbx):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    auth = {"htpasswd": {"realm": "tests", "path": str(tmp_path / "htpasswd")}}
    registry.push("private", Image(busybox_layer(), Env=[f"NAME={name}"]))
    with contextlib.closing(Registry(tmp_path, storage=registry.storage, auth=auth)) as guarded:
        image = f"{guarded.host}/private"
        for login in [{}, {"username": "ann", "password": "wrong"}]:
            with pytest.raises(BuildException, match="cannot pull"):
                build(Template().from_image(image, **login), name)
        template = Template().from_image(image, **CREDENTIALS)
        with pytest.raises(BuildException, match="only the server's own key"):
            build(template, name, api_key=server.tenant(name).key)
        assert CREDENTIALS["password"] not in "".join(build(template, name))
    assert out(make_sbx(name), "echo $NAME") == name


def test_a_template_can_have_the_name_of_its_image(start_server, registry):
    registry.push("library/tiny", Image(busybox_layer()))
    config = f'registries = [{{ host = "docker.io", mirror = "{registry.host}" }}]'
    with E2b(start_server(config=config)).in_this_process():
        for word in ["one", "two"]:
            build(Template().from_image("tiny").run_cmd(f"echo {word} >>note"), "tiny")
            assert Sandbox.create("tiny").files.read("note") == f"{word}\n"
        assert Template.delete("tiny")


def test_bad_requests_are_refused_by_name(e2b, name):
    template = Template().from_base_image()
    for given, options, cause in [
        ("base", {}, "base is reserved"),
        ("my app", {}, "Invalid name"),
        (name, {"tags": ["a:b"]}, "Invalid name"),
        (name, {"cpu_count": 0}, "cpus must be"),
        (name, {"memory_mb": 512, "max_memory_mb": 256}, "memoryMB is above"),
    ]:
        with pytest.raises(BuildException, match=f"400: .*{cause}"):
            Template.build(template, given, **options)
    with pytest.raises(BuildException, match=r"400: .*from_aws_registry; call from_image"):
        Template.build(Template().from_aws_registry("127.0.0.1:1/app", "id", "key", "here"), name)
    with pytest.raises(BuildException, match=r"404: .*not found"):
        Template.get_build_status(BuildInfo(name, str(uuid.uuid4()), name, name))

    def start(**step):
        id = e2b.api("POST", "/v3/templates", {"name": name}).json()["buildID"]
        body = {"fromTemplate": "base", "steps": [step]}
        e2b.api("POST", f"/v2/templates/{name}/builds/{id}", body)
        return ended(BuildInfo(name, id, name, name)).reason.message

    assert '"EXPOSE" in step 1' in start(type="EXPOSE", args=["80"])
    assert "step 1: ENV has the wrong arguments" in start(type="ENV", args=["A"])
    assert "not been uploaded" in start(type="COPY", args=["a", "b"], filesHash="0" * 64)


def test_an_uploads_url_opens_that_upload_alone(e2b, server, name):
    route, tar = f"/templates/{name}/files/{os.urandom(32).hex()}", tar_of(member("a", b"1"))
    url = urlsplit(e2b.api("GET", route).json()["url"])
    for method, path in [
        ("PUT", route),
        ("GET", f"{route}?{url.query}"),
        ("PUT", f"/templates/{name}/files/{'0' * 64}?{url.query}"),
    ]:
        assert e2b.request(method, path, tar).status == 401
    assert e2b.request("PUT", f"{route}?{url.query}", tar[:700]).status == 400
    assert not e2b.api("GET", route).json()["present"]
    assert e2b.request("PUT", f"{route}?{url.query}", tar).status == 200
    assert e2b.api("GET", route).json()["present"]
    assert not server.tenant(name).call("GET", route).json()["present"]


def test_a_build_is_its_tenants_own_and_within_its_quota(server, tmp_path, name):
    ann, bob = server.tenant(f"{name}-ann", sandboxes=1), server.tenant(f"{name}-bob", sandboxes=0)
    (tmp_path / "note").write_text("hers")
    template = Template(tmp_path).from_base_image().copy("note", "note")
    built = Template.build(template.set_start_cmd("sleep 999", "true"), name, api_key=ann.key)
    with Sandbox.create(name, api_key=ann.key) as sbx:
        assert sbx.files.read("note") == "hers"
    for stranger in [bob, server]:
        assert not Template.exists(name, api_key=stranger.key)
        with pytest.raises(BuildException, match="404"):
            Template.get_build_status(built, api_key=stranger.key)
    with pytest.raises(BuildException, match="quota"):
        Template.build(template, name, api_key=bob.key)


def test_a_restart_keeps_what_was_built_and_fails_what_was_not(start_server):
    def endless(name):
        template = Template().from_base_image().run_cmd("echo begun; sleep 999")
        build = Template.build_in_background(template, name)
        assert Template.get_build_status(build).status == "building"
        wait_until(lambda: "begun" in str(Template.get_build_status(build).log_entries[-1:]))
        return build

    server = start_server()
    with E2b(server).in_this_process():
        built = Template.build(Template().from_base_image().set_envs({"A": "1"}), "whole")
        endless("deleted")
        assert Template.delete("deleted")
        wait_until(lambda: server.call("GET", "/api/v1/sandboxes").json() == [], "its end")
        cut = endless("cut")
    server.kill()
    server = start_server(data_dir=server.data_dir)
    with E2b(server).in_this_process():
        assert Template.get_build_status(built).status == "ready"
        status = Template.get_build_status(cut)
        assert status.status == "error" and "restarted" in status.reason.message
        wait_until(
            lambda: server.call("GET", "/api/v1/sandboxes").json() == [], "its sandbox to go"
        )
        assert out(Sandbox.create("whole"), "echo $A") == "1"


def test_the_other_releases_build_too(e2b, tmp_path, name):
    (tmp_path / "note").write_text(name)
    assert e2b.old_python(f"""
from e2b import Sandbox, Template, wait_for_file
template = Template({str(tmp_path)!r}).from_base_image().copy("note", "old")
Template.build(template.set_start_cmd("cp old /tmp", wait_for_file("/tmp/old")), alias="{name}")
with Sandbox.create("{name}") as sbx:
    print(sbx.files.read("/tmp/old"))
""").split() == [name]
    assert e2b.javascript(f"""
import {{ Sandbox, Template }} from "e2b";
const template = Template({{ fileContextPath: "{tmp_path}" }}).fromTemplate("{name}");
template.copy(".", "new", {{ mode: 0o700, forceUpload: true }}).runCmd("echo said so");
const onBuildLogs = (entry) => entry.message === "said so" && console.log("logged");
const built = await Template.build(template, "{name}:js", {{ onBuildLogs }});
const {{ buildId }} = await Template.assignTags("{name}:js", "stable");
const sbx = await Sandbox.create("{name}:stable");
console.log(buildId === built.buildId, await sbx.files.read("new/note"));
await sbx.kill();
""").split() == ["logged", "true", name]
