"""Programs that a sandbox keeps running, and commands that a restart ends."""

import asyncio
import io

import pytest

from sandbank import AsyncSandbox, Images, Sandbox, Service, errors
from support import wait_until
from support.cli import Cli
from support.data import member, sh, tar_of
from support.images import Image, busybox_layer, saved_by_new_docker
from support.services import WEB, fetch
from support.vercel import Project

# Debian's redis-tools has the server under this name. Its redis-server would start one on the host.
REDIS = Service("exec -a redis-server redis-check-rdb --save ''", ready="redis-cli ping")

pytestmark = pytest.mark.needs_tools


def is_back(box, name, restarts):
    found = box.services()[name]
    return (found.state, found.restarts) == ("ready", restarts)


@pytest.mark.without_root("subordinate", "single")
def test_a_service_is_ready_after_a_create_a_fork_a_resume_and_a_crash(server):
    with server.create(services={"db": REDIS, "web": WEB}) as box:
        assert sh(box, "redis-cli ping") == "PONG\n"
        db = box.services()["db"]
        assert (db.state, db.restarts, db.error) == ("ready", 0, None)
        assert "Ready to accept connections" in db.output
        with box.fork() as fork:
            assert {found.state for found in fork.services().values()} == {"ready"}
            assert fetch(server, fork.url(8000)) == 200

        url = box.url(8000)
        sh(box, "redis-cli set kept 1")
        box.pause()
        box.resume()
        assert sh(box, "redis-cli get kept") == "1\n"
        box.stop()
        wait_until(lambda: box.services()["db"].state == "stopped")
        box.resume()
        assert is_back(box, "db", 0)
        assert fetch(server, url) == 200

        sh(box, f"kill -9 {box.services()['db'].pid}")
        wait_until(lambda: is_back(box, "db", 1))
        assert box.services()["db"].exit_code == 137
        sh(box, "redis-cli shutdown")
        wait_until(lambda: is_back(box, "db", 2))
        assert box.restart_service("db").restarts == 3
        assert is_back(box, "web", 0)


def test_a_resume_right_after_a_stop_waits_for_them(server):
    with server.create(services={"web": WEB}, auto_resume=True) as box:
        for _ in range(5):
            box.stop()
            box.resume()
            assert is_back(box, "web", 0)
        box.stop()
        assert fetch(server, box.url(8000)) == 200


def test_a_failure_gives_the_output_and_leaves_nothing(server):
    def refused(match, **services):
        with pytest.raises(errors.ServiceFailed, match=f"(?s){match}"):
            server.create(name="failing", services=services)

    refused("db exited with 3.*no config", db=Service("echo no config >&2; exit 3", 6379))
    refused("exited with 127.*not found", typo="redis-servre")
    refused("cannot run absent", typo=Service(["absent"]))
    refused("exited with 0.*port 80", done=Service("true", 80))
    slow = Service("echo loading; sleep 600", "echo not yet; false", ready_timeout=1)
    refused("ready_timeout of 1 .*not yet.*loading", slow=slow, web=WEB)
    refused("has not ended", stuck=Service("sleep 600", "sleep 600", ready_timeout=0.2))
    assert "failing" not in [info.name for info in Sandbox.list(**server.access)]


@pytest.mark.parametrize(
    ("services", "cause"),
    [
        ({"a b": "true"}, "a name is"),
        ({"a": " "}, "command is empty"),
        ({"a": Service("true", 0)}, "port"),
        ({"a": Service("true", 70000)}, "port"),
        ({"a": Service("true", ready_timeout=-1)}, "ready_timeout"),
        ({"a": Service()}, "no ENTRYPOINT"),
        ({f"s{number}": "true" for number in range(65)}, "64 services"),
    ],
)
def test_bad_declarations_are_refused(server, services, cause):
    with pytest.raises((errors.InvalidArgument, errors.LimitExceeded), match=cause):
        server.create(services=services)


def test_one_may_need_another(server):
    late = Service("sleep 0.3; touch db; sleep 600", "test -e db")
    app = Service("test -e db && touch app && sleep 600", "test -e app")
    with server.create(services={"app": app, "db": late}) as box:
        assert box.services()["app"].state == "ready"


@pytest.mark.without_root("single")
def test_one_may_go_to_the_background_or_finish(server):
    forking = Service(f"{REDIS.command} --daemonize yes --pidfile /tmp/pid", REDIS.ready)
    with server.create(services={"db": forking, "once": "echo ran >>log"}) as box:
        sh(box, "kill -9 $(cat /tmp/pid)")
        wait_until(lambda: is_back(box, "db", 1))
        assert (box.services()["once"].state, box.files.read("log")) == ("finished", "ran\n")


def test_crashes_back_off_and_a_fork_is_still_made(server):
    flaky = Service("date +%s.%N; test -e broken && exit 1; sleep 600 & exec sleep 601")
    with server.create(services={"flaky": flaky}) as box:
        sh(box, f"touch broken; kill {box.services()['flaky'].pid}")
        wait_until(lambda: len(box.services()["flaky"].output.split()) >= 5)
        found = box.services()["flaky"]
        *_, fourth, fifth = map(float, found.output.split()[:5])
        assert fifth - fourth >= 0.8
        assert "exited with 1" in found.error
        assert box.run("pgrep sleep").exit_code == 1
        with pytest.warns(UserWarning, match="flaky exited with 1"), box.fork() as fork:
            fork.files.remove("broken")
            assert fork.restart_service("flaky").error is None


def test_a_restore_that_stops_one_brings_it_back(server):
    holder = Service(
        "exec 3<>data; cat <&3 >/dev/shm/seen; exec python3 -m http.server 8000", ready=8000
    )
    with server.create(services={"db": holder, "other": "sleep 600"}) as box:
        box.files.write("data", "old")
        before = box.snapshot()
        box.files.write("data", "new")
        with pytest.raises(errors.Busy):
            box.restore(before)
        assert box.restore(before, stop_processes=True).stopped
        assert is_back(box, "db", 1)
        assert is_back(box, "other", 0)
        assert box.files.read("/dev/shm/seen") == "old"


@pytest.mark.without_root("single")
def test_an_undo_or_a_merge_that_stops_one_brings_it_back_also_after_a_pause(server):
    holder = Service(f"exec 3<>data; cat <&3 >/dev/shm/seen; exec {WEB.command}", ready=8000)
    with server.create(services={"db": holder}, track=True) as box:
        box.files.write("data", "old")
        changed = box.run("printf new >data")
        with pytest.raises(errors.Busy):
            box.undo(changed)
        assert box.undo(changed, stop_processes=True).stopped
        assert is_back(box, "db", 1) and box.files.read("/dev/shm/seen") == "old"
        with box.fork() as fork:
            fork.files.write("data", "forked")
            merged = box.merge(fork, stop_processes=True)
        assert is_back(box, "db", 2) and box.files.read("/dev/shm/seen") == "forked"
        box.pause()
        box.undo(merged, stop_processes=True)
        box.resume()
        assert is_back(box, "db", 3) and box.files.read("/dev/shm/seen") == "old"


def test_a_templates_services_run_through_e2b_and_vercel(server, e2b):
    from e2b import Sandbox as E2bSandbox

    with server.create(services={"web": WEB}) as box:
        template = box.snapshot("served")
    connect = "echo >/dev/tcp/127.0.0.1/8000 && echo up"
    with E2bSandbox.create("served") as sbx:
        assert (sbx.commands.run(connect).stdout, sbx.commands.list()) == ("up\n", [])
    with Project(server).tidy_client() as client:
        made = client.create_sandbox(image="served")
        made.stop()
        assert made.run_process("bash", ["-c", connect], capture_output=True).stdout == "up\n"
    box.store.delete(template)


def test_services_are_not_steps_or_commands(server):
    with server.create(track=True, services={"db": REDIS}) as box:
        box.restart_service("db")
        ran = box.run("touch mine")
        assert [(entry.id, entry.overlaps) for entry in box.log()] == [(ran.step, [])]
        assert [info.command for info in box.commands()] == ["touch mine"]


def test_output_is_bounded(server):
    loud = Service(
        "head -c 20000000 /dev/zero | tr '\\0' x; echo end; touch said; sleep 600", "ls said"
    )
    with server.create(services={"loud": loud}) as box:
        wait_until(lambda: box.services()["loud"].output.endswith("end\n"))
        assert len(box.services()["loud"].output) == 64 << 10


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_restart_brings_services_back_and_reports_commands_as_ended(start_server, how):
    server = start_server()
    marking = Service(f"echo >>/tmp/starts; {WEB.command}", 8000)
    box, resting = server.create(services={"web": marking}), server.create(services={"web": WEB})
    resting.stop()
    url, sleeper = box.url(8000), box.start("sleep 600")
    getattr(server, how)()

    server = start_server(data_dir=server.data_dir, key=server.key, port=server.port)
    [starts] = server.data_dir.glob(f"sandboxes/{box.id}/upper/**/tmp/starts")
    wait_until(lambda: starts.read_text() == "\n\n", "a start with no call")
    assert fetch(server, url) == 200
    assert resting.services()["web"].state == "stopped"
    [info] = box.commands()
    assert (info.id, info.exit_code, info.interrupted) == (sleeper.id, 137, True)
    assert box.attach(sleeper.id).wait().exit_code == 137
    assert box.log()[-1].command.exit_code == 137


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_tracked_command_that_a_restart_ends_is_a_gap(start_server, tmp_path, how):
    server = start_server()
    box = server.create(track=True)
    writer = box.start("touch made; sleep 600")
    wait_until(lambda: box.files.exists("made"))
    getattr(server, how)()

    server = start_server(data_dir=server.data_dir, key=server.key, port=server.port)
    result = box.attach(writer.id).wait()
    assert result.interrupted and result.changes is None and "server stopped" in result.gap
    with pytest.raises(errors.InvalidArgument, match=r"not recorded.*server stopped"):
        box.undo(writer.id)
    assert "sleep 600 (interrupted)" in Cli(server.env, tmp_path).text("log", box.id)
    box.undo()
    assert not box.files.exists("made")


def test_an_images_entrypoint_runs_as_docker_would_run_it(server):
    script = b'#!/bin/sh\necho "$(id -un) $PWD $*" >/tmp/ran; exec httpd -f -p 8000'
    layer = tar_of(member("start", script, mode=0o755))
    image = Image(busybox_layer(), layer, Entrypoint=["/start", "a"], Cmd=["b"])
    Images(**server.access).import_archive(io.BytesIO(saved_by_new_docker("served:1", image)))
    with server.create("served:1") as box:
        assert box.services() == {}
    with server.create("served:1", entrypoint=True) as box:
        assert box.services()["entrypoint"].command == "/start a b"
    with server.create("served:1", services={"web": Service(ready=8000)}, sudo=False) as box:
        assert (box.files.read("/tmp/ran"), sh(box, "id -un")) == ("root / a b\n", "user\n")
        template = box.snapshot()
    for services, names in [(None, ["web"]), ({"web": None}, []), (False, [])]:
        with server.create(snapshot=template, services=services) as box:
            assert list(box.services()) == names


def test_a_manifests_services_start_after_its_files(server, tmp_path):
    (tmp_path / "m.toml").write_text("""
        files = [{ path = "serve.sh", content = "echo serving; python3 -m http.server $PORT" }]
        [services.web]
        command = ["sh", "serve.sh"]
        ready = 8000
        ready_timeout = "20s"
        env = { PORT = 8000 }
    """)
    with server.create(manifest=tmp_path / "m.toml") as box:
        assert is_back(box, "web", 0)
    cli = Cli(server.env, tmp_path)
    get = ["curl", "-s", "--noproxy", "*", "127.0.0.1:8000/serve.sh"]
    assert "echo serving" in cli.text("run", "--manifest", "m.toml", "--", *get)


def test_services_can_be_left_out_in_and_of_a_manifest(server, tmp_path):
    with server.create(services={"a": "sleep 600", "b": "sleep 600"}) as box:
        template = box.snapshot()
    manifest = tmp_path / "m.toml"
    manifest.write_text("services = { a = false, c = 'sleep 600' }")
    for services, names in [(None, ["b", "c"]), (False, [])]:
        with server.create(snapshot=template, manifest=manifest, services=services) as box:
            assert list(box.services()) == names
    cli = Cli(server.env, tmp_path)
    made = cli.text("create", "--manifest", "m.toml", "--no-services", "--service", "d=sleep 600")
    assert [service["name"] for service in cli.json("services", made)] == ["d"]


def test_a_service_gets_a_withheld_variable_from_run(server, tmp_path):
    needy = {"db": "test $DB_PASSWORD && sleep 600"}
    with server.create(env={"DB_PASSWORD": "hush"}, services=needy) as box:
        cli = Cli(server.env, tmp_path)
        cli("snapshot", box.id, "--name", "needy")
    with pytest.raises(errors.ServiceFailed, match="did not keep DB_PASSWORD"):
        server.create("needy")
    cli("run", "--image", "needy", "-e", "DB_PASSWORD=1", "true")
    cli("run", "--service", f"db={needy['db']}", "-e", "DB_PASSWORD=1", "true")


def test_a_script_whose_interpreter_is_missing_says_so(box):
    box.files.write("serve.sh", "#!/bin/sh\r\nsleep 600\r\n", mode=0o755)
    with pytest.raises(errors.NotFound, match="interpreter"):
        box.run(["./serve.sh"])


@pytest.mark.parametrize("copied", [".", "serve.sh"])
def test_services_start_after_copies(server, tmp_path, copied):
    (tmp_path / "serve.sh").write_text("touch /tmp/served; sleep 600")
    service = ["--service", "web=sh serve.sh", "--ready", "web=ls /tmp/served"]
    Cli(server.env, tmp_path)("run", "--copy", copied, *service, "ls", "/tmp/served")


def test_the_command_line_and_async_python(server, tmp_path):
    cli = Cli(server.env, tmp_path)
    made = cli.text("create", "--service", f"db={REDIS.command}", "--ready", "db=6379")
    assert cli.text("services", made).splitlines()[1].split()[:3] == ["db", "ready", "0"]
    assert "Redis" in cli.text("services", made, "db")
    assert cli.json("services", made, "db", "--restart")[0]["restarts"] == 1
    assert b"no service" in cli("services", made, "other", status=1).stderr

    async def restarts():
        async with await AsyncSandbox.connect(made, **server.access) as box:
            await box.restart_service("db")
            return (await box.services())["db"].restarts

    assert asyncio.run(restarts()) == 2
    failed = cli("create", "--service", "db=echo why; false", status=1)
    assert b"why" in failed.stderr
    assert b"twice" in cli("create", "--service", "a=b", "--service", "a=c", status=1).stderr
    assert b"no --service" in cli("create", "--ready", "db=1", status=1).stderr
