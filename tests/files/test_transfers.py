"""Large files and stalled transfers. test_cuts.py has broken connections and lost replies."""

import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbank import Sandbox, errors
from support import Proxy, wait_until
from support.data import MIB, member, names, noise, sh, tar_of

pytestmark = pytest.mark.without_root("subordinate", long=True)

LARGE = noise(24 * MIB)


@pytest.fixture
def large_file(tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    return tmp_path / "large"


@pytest.mark.parametrize("size", [0, 1000, 6 * MIB])
def test_a_file_keeps_its_mode_and_time_and_reports_progress(box, tmp_path, size):
    source, copy, up, down = tmp_path / "source", tmp_path / "new" / "copy", [], []
    source.write_bytes(noise(size))
    source.chmod(0o751)
    report = box.files.upload(source, "d/f", progress=lambda *step: up.append(step))
    box.files.download("d/f", copy, progress=lambda *step: down.append(step))
    assert (report.entries, report.bytes, copy.read_bytes()) == (1, size, noise(size))
    assert (copy.stat().st_mode, copy.stat().st_mtime_ns) == (0o100751, source.stat().st_mtime_ns)
    for steps in (up, down):
        assert steps == sorted(steps) and steps[-1] == (size, size)


def test_a_missing_side_is_not_found(box, tmp_path):
    with pytest.raises(errors.NotFound, match="missing"):
        box.files.upload(tmp_path / "missing", "f")
    with pytest.raises(errors.NotFound, match="missing"):
        box.files.download("missing", tmp_path / "f")
    assert names(box) == list(tmp_path.iterdir()) == []


def test_a_restarted_server_does_not_guess_an_outcome(start_server):
    first = start_server()
    proxy = Proxy(first)
    box = Sandbox.create(**proxy.access)
    trap = proxy.hold(b"PUT", reply_bytes=0)
    with ThreadPoolExecutor() as pool:
        write = pool.submit(box.files.write, "log", "once", append=True)
        trap.wait()
        first.kill()
        proxy.server = start_server(data_dir=first.data_dir, key=first.key)
        proxy.cut_all()
        with pytest.raises(errors.OutcomeUnknown):
            write.result()
    assert box.files.read("log") == "once"
    proxy.close()


def test_slow_and_steady_outlasts_the_timeout(box):
    def slow():
        for _ in range(15):
            time.sleep(0.1)
            yield b"x" * 100

    assert box.files.write("f", slow(), timeout=1, chunk_size=100).size == 1500


def test_a_compressors_output_streams_in(box, large_file):
    with subprocess.Popen(["gzip", "-1c", large_file], stdout=subprocess.PIPE) as gzip:
        box.files.write("f.gz", gzip.stdout)
    assert box.run("gunzip < f.gz").stdout_bytes == LARGE


def test_an_exception_from_progress_stops_the_transfer(box, large_file):
    def stop(done, total):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        box.files.upload(large_file, "f", progress=stop)
    assert names(box) == []


def test_an_abandoned_upload_expires(start_server):
    server = start_server(config='upload_expiry = "1s"')
    with server.create() as box:
        file = box.files.open("f", "wb")
        file.write(b"abandoned")
        file.flush()
        assert server.staged_files() == 1
        wait_until(lambda: server.staged_files() == 0, "the upload to expire")
        with pytest.raises(errors.NotFound):
            file.close()
        assert names(box) == []


def test_stalled_transfers_do_not_block_the_server(box, proxied_box, proxy):
    sh(box, "mkdir d; head -c 32M /dev/urandom > d/f")
    archive = tar_of(member("f", noise(MIB)))
    calls = [
        (b"PUT /api", "request_bytes", lambda: proxied_box.files.write("same", noise(MIB))),
        (b"/tar", "request_bytes", lambda: proxied_box.files.import_tar("e", io.BytesIO(archive))),
        (b"/content", "reply_bytes", lambda: proxied_box.files.read("d/f", encoding=None)),
        (b"/tar", "reply_bytes", lambda: proxied_box.files.export_tar("d", io.BytesIO())),
    ] * 4
    with ThreadPoolExecutor(len(calls)) as pool:
        traps, stalled = [], []
        for route, side, call in calls:
            traps.append(proxy.hold(route, **{side: 100_000}))
            stalled.append(pool.submit(call))
            traps[-1].wait()
        box.files.write("same", "meanwhile")
        assert sh(box, "cat same") == "meanwhile"
        assert not any(future.done() for future in stalled)
        for trap, future in zip(traps, stalled, strict=True):
            trap.release()
            future.result()


LARGE_FILE = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))
from sandbank import Sandbox

def block(number):
    return number.to_bytes(8, "big") + bytes((1 << 20) - 8)

mib = int(sys.argv[1])
with Sandbox.create(memory="128 MiB") as box:
    assert box.files.write("f", map(block, range(mib))).size == mib << 20
    with box.files.open("f", "rb") as file:
        assert all(file.read(1 << 20) == block(number) for number in range(mib))
        assert file.read() == b""
"""


@pytest.mark.large
@pytest.mark.timeout(600)
@pytest.mark.needs_root
def test_a_file_far_larger_than_the_memory_allowed(start_server, size):
    server = start_server()
    # Both are past what 32 bits can count.
    subprocess.run(
        [sys.executable, "-c", LARGE_FILE, size("4100", "6144")], env=server.env, check=True
    )
    status = dict(
        line.split(":") for line in Path(f"/proc/{server.pid}/status").read_text().splitlines()
    )
    assert int(status["VmHWM"].split()[0]) < 128 * 1024


def test_an_upload_leaves_an_existing_file_its_mode_and_owner(box, tmp_path):
    (tmp_path / "new").write_text("new")
    for name, user, mode in [("private", "user", 0o640), ("shared", "root", 0o666)]:
        box.files.write(name, "old", mode=mode, user=user)
        box.files.upload(tmp_path / "new", name)
        info = box.files.stat(name)
        assert (box.files.read(name), info.mode, info.owner) == ("new", mode, user)
