import json

import pytest

from support.paths import KERNELS

INSIDE = "/home/user/kernels"
# As `deno jupyter --install` and `python -m bash_kernel.install` write them.
SPECS = {
    "deno": ("typescript", [f"{INSIDE}/bin/deno", "jupyter", "--kernel", "--conn"]),
    "bash": ("bash", ["python3", "-m", "bash_kernel", "-f"]),
}


@pytest.fixture(scope="package")
def server(start_lasting_server):
    """It has the template `code-interpreter-v1`, with kernels for Python, Deno, Java and Bash."""
    server = start_lasting_server()
    env = {
        "PYTHONPATH": INSIDE,
        "JUPYTER_PATH": f"{INSIDE}/share/jupyter",
        "DENO_NO_UPDATE_CHECK": "1",
    }
    with server.create(env=env, network=False, durable=False) as box:
        box.files.upload(KERNELS / "python", INSIDE)
        for name, (language, argv) in SPECS.items():
            spec = json.dumps({"language": language, "argv": [*argv, "{connection_file}"]})
            box.files.write(
                f"/usr/local/share/jupyter/kernels/{name}/kernel.json", spec, user="root"
            )
        # Matplotlib lists the fonts once.
        box.run("python3 -c 'import matplotlib.font_manager'")
        box.snapshot("code-interpreter-v1")
    return server


@pytest.fixture
def box(server):
    with server.create("code-interpreter-v1") as box:
        yield box


@pytest.fixture(scope="package")
def shared(server):
    """For tests that leave its kernels running, and so need not wait for new ones."""
    with server.create("code-interpreter-v1", env={"PLACE": "sandbox"}) as box:
        yield box
