"""s3fs and `rclone mount`, each in a mount namespace that ends with it."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import BenchError
from bench.minio import Endpoint
from bench.nginx import CURL
from bench.prepare import find_program
from bench.processes import free_port, run, stopping, wait_until


@dataclass(frozen=True)
class PeerMount:
    pid: int
    path: Path
    is_uploading: Callable[[], bool]

    def run(self, script: str, cwd: Path, *, seconds: float) -> str | None:
        """Gives the output once the uploads are done too, or None if `seconds` pass first."""
        deadline = time.monotonic() + seconds
        enter = ["nsenter", f"--target={self.pid}", "--user", "--mount", "--preserve-credentials"]
        command = [*enter, "bash", "-euo", "pipefail", "-c", f'cd "$0"; {script}', str(cwd)]
        variables = {**os.environ, "MOUNT": str(self.path)}
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
            except subprocess.TimeoutExpired:
                return None
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    # A process in `close` cannot die while the mount is still uploading.
                    os.kill(self.pid, signal.SIGKILL)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, script)
        while self.is_uploading():
            if time.monotonic() > deadline:
                return None
            time.sleep(0.05)
        return output


@contextmanager
def _mounted(folder: Path, command: list[str], variables: dict[str, str]) -> Iterator[int]:
    (folder / "mount").mkdir()
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    log = folder / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "--propagation=private", *command],
            env=variables,
            stdout=output,
            stderr=output,
        )
    mounts = Path(f"/proc/{process.pid}/mounts")
    with stopping(process, signal.SIGKILL):
        try:
            wait_until(lambda: f"{folder.name}/mount " in mounts.read_text(), process, command[0])
        except (BenchError, OSError) as error:
            raise BenchError(f"{error}\n{log.read_text(errors='replace')}") from None
        yield process.pid


@contextmanager
def s3fs(folder: Path, endpoint: Endpoint, bucket: str, _many_writes: bool) -> Iterator[PeerMount]:
    options = f"url={endpoint.url},use_path_request_style,tmpdir={folder}"
    keys = {"AWSACCESSKEYID": endpoint.key, "AWSSECRETACCESSKEY": endpoint.secret}
    with _mounted(folder, ["s3fs", bucket, f"{folder}/mount", "-f", "-o", options], keys) as pid:
        # It uploads in `close`.
        yield PeerMount(pid, folder / "mount", lambda: False)


@contextmanager
def rclone(folder: Path, endpoint: Endpoint, bucket: str, many_writes: bool) -> Iterator[PeerMount]:
    """With `many_writes` it has a cache, so that it can upload several files at a time."""
    command = [find_program("rclone") or "rclone", "mount", f":s3:{bucket}", f"{folder}/mount"]
    address, password = f"127.0.0.1:{free_port()}", endpoint.secret
    if many_writes:
        command += ["--vfs-cache-mode=writes", "--vfs-write-back=100ms"]
        command += ["--rc", f"--rc-addr={address}", "--rc-user=bench", f"--rc-pass={password}"]
    settings = {
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENDPOINT": endpoint.url,
        "RCLONE_S3_ACCESS_KEY_ID": endpoint.key,
        "RCLONE_S3_SECRET_ACCESS_KEY": endpoint.secret,
    }

    def is_uploading() -> bool:
        if not many_writes:
            return False
        ask = ["--user", f"bench:{password}", "--request", "POST", f"http://{address}/vfs/stats"]
        cache = json.loads(run(*CURL, *ask))["diskCache"]
        return bool(cache["uploadsQueued"] or cache["uploadsInProgress"])

    with _mounted(folder, command, settings) as pid:
        yield PeerMount(pid, folder / "mount", is_uploading)


PEERS = {"s3fs": s3fs, "rclone": rclone}
