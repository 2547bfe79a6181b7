import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.paths import KERNELS

INSIDE = "/usr/local/kernels"
# As `deno jupyter --install` and `python -m bash_kernel.install` write them.
SPECS = {
    "deno": ("typescript", [f"{INSIDE}/bin/deno", "jupyter", "--kernel", "--conn"]),
    "bash": ("bash", ["python3", "-m", "bash_kernel", "-f"]),
}


@pytest.fixture(scope="package")
def layer():
    """What the server finds added to the host's /usr. Hard links spare it from storing a copy."""
    with tempfile.TemporaryDirectory(dir=KERNELS) as folder:
        local = Path(folder, "local")
        for name, (language, argv) in SPECS.items():
            spec = local / "share/jupyter/kernels" / name / "kernel.json"
            spec.parent.mkdir(parents=True)
            spec.write_text(
                json.dumps({"language": language, "argv": [*argv, "{connection_file}"]})
            )
        subprocess.run(["cp", "-al", KERNELS / "python", local / "kernels"], check=True)
        Path(folder).chmod(0o755)
        yield folder


@pytest.fixture(scope="package")
def server(start_lasting_server, layer):
    """It has the template `code-interpreter-v1`, with kernels for Python, Deno, Java and Bash."""
    lower = shlex.quote(f"lowerdir={layer}:/usr")
    server = start_lasting_server(first=f"mount -t overlay -o {lower} kernels /usr")
    env = {
        "PYTHONPATH": INSIDE,
        "JUPYTER_PATH": f"{INSIDE}/share/jupyter",
        "DENO_NO_UPDATE_CHECK": "1",
    }
    with server.create(env=env, network=False, durable=False) as box:
        # Matplotlib lists the fonts once.
        box.run("python3 -c 'import matplotlib.font_manager'")
        box.snapshot("code-interpreter-v1")
    yield server
    server.stop()


@pytest.fixture
def box(server):
    with server.create("code-interpreter-v1") as box:
        yield box


@pytest.fixture(scope="package")
def shared(server):
    """For tests that leave its kernels running, and so need not wait for new ones."""
    with server.create("code-interpreter-v1", env={"PLACE": "sandbox"}) as box:
        yield box
