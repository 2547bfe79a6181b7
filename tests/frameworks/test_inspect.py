"""The provider for Inspect AI: under Inspect's own checks, and in its evaluations."""

import asyncio
import contextlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

from sandbank import Images, Network, Sandbox, Service, errors
from support.data import member, tar_of
from support.images import ARCHITECTURE, Image, busybox_layer, saved_by_new_docker

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
DOCKERFILE = """
FROM host
ENV MODE=built
WORKDIR /app
COPY copied .
RUN echo two >made
"""


@pytest.fixture(scope="module")
def server(start_lasting_server):
    server = start_lasting_server()
    script = b'#!/bin/sh\necho "$(id -un) $*" >/tmp/started; exec "$@"'
    layer = tar_of(member("start", script, mode=0o755))
    for name, image in {
        "plain:1": Image(busybox_layer()),
        "served:1": Image(
            busybox_layer(), layer, User="user", WorkingDir="/tmp", Entrypoint=["/start"], Cmd=["a"]
        ),
    }.items():
        Images(**server.access).import_archive(io.BytesIO(saved_by_new_docker(name, image)))
    return server


@pytest.fixture
def provider(server, monkeypatch):
    # The import takes seconds, which only these tests should pay.
    from sandbank.inspect_ai import SandbankSandboxEnvironment

    monkeypatch.setenv("SANDBANK_URL", server.url)
    monkeypatch.setenv("SANDBANK_API_KEY", server.key)
    yield SandbankSandboxEnvironment
    assert Sandbox.list() == []
    asyncio.run(SandbankSandboxEnvironment.task_cleanup("task", None, True))


@pytest.fixture
def sample(provider):
    @contextlib.asynccontextmanager
    async def sample(config=None, **metadata):
        await provider.task_init("task", config)
        made = await provider.sample_init("task", config, metadata)
        try:
            yield made
        finally:
            await provider.sample_cleanup("task", config, made, False)

    return sample


@pytest.fixture
def compose(tmp_path):
    def save(text):
        (tmp_path / "compose.yaml").write_text(text)
        return str(tmp_path / "compose.yaml")

    return save


@pytest.fixture
def inspect(server, tmp_path):
    """Runs the command in a task's folder, with the entry point that the wheel has."""
    record = tmp_path / "site/sandbank-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: sandbank\nVersion: 0\n")
    [(name, module)] = PROJECT["entry-points"]["inspect_ai"].items()
    (record / "entry_points.txt").write_text(f"[inspect_ai]\n{name} = {module}\n")
    (folder := tmp_path / "task").mkdir()
    shutil.copy(Path(__file__).with_name("suites") / "inspect_tasks.py", folder / "tasks.py")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    (folder / "copied").write_text("one\n")
    env = server.env | {"PYTHONPATH": record.parent, "INSPECT_LOG_FORMAT": "json"}

    def run(*arguments):
        command = [sys.executable, "-m", "inspect_ai._cli.main", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        logs = [json.loads(log.read_text()) for log in tmp_path.glob("logs/*.json")]
        return done.stdout + done.stderr, {log["eval"]["task"]: log for log in logs}

    return run


async def said(environment, script):
    result = await environment.exec(["sh", "-c", script])
    assert result.success, result.stderr
    return result.stdout.strip()


@pytest.mark.timeout(300)
async def test_all_of_inspects_own_checks(sample):
    from inspect_ai.util._sandbox import self_check

    at_once = asyncio.Semaphore(4)

    async def check(name):
        async with at_once, sample() as made:
            await getattr(self_check, name)(made["default"])

    names = self_check.__all__
    outcomes = await asyncio.gather(*map(check, names), return_exceptions=True)
    assert {name: error for name, error in zip(names, outcomes, strict=True) if error} == {}
    assert len(names) > 40


@pytest.mark.timeout(300)
def test_an_evaluation_builds_its_dockerfile_and_cleans_up(inspect, server):
    output, logs = inspect("eval", "task/tasks.py", "--display", "plain")
    assert set(logs) == {"built", "configured", "broken"}, output
    for name, count in [("built", 4), ("configured", 1)]:
        assert logs[name]["status"] == "success", output
        answers = [one["scores"]["includes"] for one in logs[name]["samples"]]
        assert [one["value"] for one in answers] == ["C"] * count, answers
    assert "RUN echo two" in output
    assert "no luck" in logs["broken"]["error"]["message"]
    assert Sandbox.list(**server.access) == []


@pytest.mark.timeout(300)
@pytest.mark.long
def test_sandboxes_are_kept_on_request_and_deleted_later(inspect, server):
    output, _ = inspect("eval", "task/tasks.py@built", "--epochs", "1", "--no-sandbox-cleanup")
    kept = Sandbox.list(**server.access)
    assert sorted(info.metadata["inspect.sample"] for info in kept) == ["1", "2"], output
    assert all(info.id in output for info in kept)
    assert Sandbox.connect(kept[0].id, **server.access).files.read("seen") == "x\n"
    with server.create() as other:
        inspect("sandbox", "cleanup", "sandbank")
        assert [info.id for info in Sandbox.list(**server.access)] == [other.id]


async def test_what_a_model_can_cause_does_not_end_its_sample(sample):
    from inspect_ai import util

    async with sample() as made:
        one = made["default"]
        assert not (await one.sandbox.network()).enabled
        assert (await one.connection(user="root")).command.endswith(f"--user root {one.sandbox.id}")
        for command, cwd, code in [
            (["absent"], None, 127),
            (["true"], "absent", 127),
            (["echo", "\0"], None, 126),
            (["echo", "x" * 200_000], None, 126),
        ]:
            result = await one.exec(command, cwd=cwd)
            assert (result.returncode, bool(result.stderr)) == (code, True)
        assert (await one.exec(["true"], input="x" * 2_000_000)).success
        with pytest.raises(util.OutputLimitExceededError):
            await one.exec(["head", "-c", "11M", "/dev/zero"])
        with pytest.raises(util.SandboxTimeoutError) as timeout:
            await one.exec(["sh", "-c", "echo so far; sleep 600"], timeout=2)
        assert (timeout.value.reason, timeout.value.truncated_output) == ("command", "so far\n")
        with pytest.raises(util.SandboxUserUnsupportedError):
            await one.read_file("/etc/passwd", user="absent")
        await one.sandbox.delete()
        with pytest.raises(util.SandboxUnavailableError):
            await one.exec(["true"])


async def test_a_cancelled_command_and_a_cancelled_start_leave_nothing(sample, provider, compose):
    import anyio

    async with sample() as made, anyio.create_task_group() as group:
        group.start_soon(made["default"].exec, ["sh", "-c", "touch begun; sleep 600"])
        await said(made["default"], "until test -e begun; do sleep 0.05; done")
        group.cancel_scope.cancel()
    never = "command: sleep 600, healthcheck: {test: 'false'}"
    config = compose(f"""
        services:
          default: {{image: "plain:1", network_mode: none}}
          slow: {{image: "plain:1", network_mode: none, {never}}}
    """)
    async with anyio.create_task_group() as group:
        group.start_soon(provider.sample_init, "task", config, {})
        while not Sandbox.list():
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()


async def test_a_config_gives_the_options_of_create_and_survives_a_log(sample, tmp_path):
    from inspect_ai.util import SandboxEnvironmentSpec

    from sandbank.inspect_ai import SandbankConfig

    config = SandbankConfig(
        image="plain:1",
        env={"MODE": "set"},
        memory="256 MiB",
        network=Network(allow=["example.test"]),
        services={"web": Service("httpd -f -p 8000", ready=8000)},
    )
    spec = SandboxEnvironmentSpec("sandbank", config)
    read = SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json(exclude_none=True))
    assert (read.model_dump_json(), hash(read)) == (spec.model_dump_json(), hash(spec))
    async with sample(read.config) as made:
        box = made["default"].sandbox
        assert await said(made["default"], "echo $MODE $(id -un) $PWD") == "set user /workspace"
        assert (await box.info()).memory == 256 << 20
        assert (await box.network()).allow == ["example.test"]
        assert (await box.services())["web"].state == "ready"
    (tmp_path / "box.toml").write_text('files = [{ path = "a", content = "declared" }]')
    async with sample(str(tmp_path / "box.toml")) as made:
        assert await made["default"].read_file("a") == "declared"
    with pytest.raises(ValueError, match="gpus"):
        SandbankConfig(gpus=1)
    with pytest.raises(errors.NotFound, match="Dockerfil"):
        await sample("Dockerfil").__aenter__()


async def test_a_compose_file_means_what_it_does_to_docker(sample, compose, tmp_path):
    (tmp_path / ".env").write_text("TAG=1\n")
    (tmp_path / "more.env").write_text("\ufeffA='from a file'\r\nPY=overridden\r\n")
    config = compose(f"""
        services:
          web:
            image: served:${{TAG}}
            command: httpd -f -p 8000
            healthcheck: {{test: [CMD, wget, -O-, '127.0.0.1:8000/started'], retries: 1}}
            network_mode: none
          agent:
            x-default: true
            image: ${{SAMPLE_METADATA_IMAGE:?}}
            platform: linux/{ARCHITECTURE}
            command: tail -f /dev/null
            init: true
            env_file: more.env
            environment: {{PY: 3.10, B: "${{UNSET:-$TAG}}$$", UNSET: null}}
            deploy: {{resources: {{limits: {{memory: 0.25gb, cpus: 1}}}}}}
            network_mode: none
    """)
    async with sample(config, image="plain:1") as made:
        assert list(made) == ["agent", "web"]
        script = "echo $(id -un) $PWD $A $PY $B ${UNSET-unset}"
        assert await said(made["agent"], script) == "root / from a file 3.10 1$ unset"
        info = await made["agent"].sandbox.info()
        assert (info.memory, info.cpus) == (256 << 20, 1)
        assert await made["agent"].sandbox.services() == {}
        assert not (await made["agent"].sandbox.network()).enabled
        assert await said(made["web"], "id -un; cat started") == "user\nuser httpd -f -p 8000"


async def test_a_compose_file_or_object_builds_its_service(sample, compose, tmp_path):
    from inspect_ai.util import ComposeConfig, ComposeService

    (tmp_path / "Dockerfile").write_text(
        "FROM plain:1\nARG WORD=default\nRUN echo $WORD >/word\nUSER user\n"
    )
    for config, word in [
        (compose("services: {default: {build: {args: [WORD=given]}}}"), "given"),
        (ComposeConfig(services={"default": ComposeService(build=str(tmp_path))}), "default"),
    ]:
        async with sample(config) as made:
            assert await said(made["default"], "id -un; cat word") == f"user\n{word}"
            assert (await made["default"].sandbox.network()).enabled
    (tmp_path / "Dockerfile").write_text("FROM plain:1\nRUN echo it broke; false\n")
    with pytest.raises(errors.SandbankError, match="it broke"):
        await sample(str(tmp_path / "Dockerfile")).__aenter__()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("services: {a: {image: x, volumes: [.:/a], privileged: true}}", "a.volumes, .*privileged"),
        ("services: {a: {image: x}}\nnetworks: {b: null}", "support networks"),
        ("services: {a: {image: x, network_mode: host}}", "network_mode: host"),
        ("services: {a: {image: x, platform: linux/s390x}}", "s390x"),
        ("services: {a: {build: {ssh: [default]}}}", "a.build.ssh"),
        ("services: {a: {image: x, deploy: {resources: {reservations: {}}}}}", "reservations"),
        ("services: {default: {image: x}, db: {image: x}}", "cannot reach each other"),
        ("services: {a: {image: x, mem_limit: lots}}", "lots"),
        ("services: {a: {image: '${UNSET?say it}'}}", "UNSET.*say it"),
        ("services: {a: {}}", "image or build"),
        ("services: [", "compose.yaml"),
        ("", "name one service"),
    ],
)
async def test_the_rest_of_a_compose_file_is_refused_by_name(provider, compose, text, cause):
    with pytest.raises((errors.Unsupported, errors.InvalidArgument), match=cause):
        await provider.task_init("task", compose(text))
