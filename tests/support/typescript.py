"""The npm package, as its users get it. Run as a program, this writes its wire types anew."""

import fcntl
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.paths import CHECKOUT
from support.server import Server

PACKAGE = CHECKOUT / "typescript"
MODULES = PACKAGE / "node_modules"
TSC = MODULES / ".bin" / "tsc"
WIRE_TYPES = PACKAGE / "src" / "wire.ts"
NPM = ["npm", "--offline", "--no-audit", "--no-fund", "--no-update-notifier"]


def wire_types(server):
    description = server.call("GET", "/api/v1/openapi.json").body
    return subprocess.check_output(["node", "scripts/wire.mjs"], input=description, cwd=PACKAGE)


def install_package(top):
    """Installs the tarball and compiles the tests against it, once for all who name `top`."""
    project = top / "node-project"
    with open(top / "node-project.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (project / "test" / "support.js").exists():
            return project
        shutil.rmtree(project, ignore_errors=True)
        project.mkdir()
        subprocess.run([*NPM, "pack", "--pack-destination", project], cwd=PACKAGE, check=True)
        (project / "package.json").write_text(json.dumps({"type": "module"}))
        subprocess.run([*NPM, "install", *project.glob("*.tgz")], cwd=project, check=True)
        for name in ("ai", "zod", "@types"):
            (project / "node_modules" / name).symlink_to(MODULES / name)
        for name in ("examples", "test"):
            shutil.copytree(PACKAGE / name, project / name)
        subprocess.run([TSC, "-p", "test"], cwd=project, check=True)
    return project


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), config="spare_sandboxes = 0")
        try:
            WIRE_TYPES.write_bytes(wire_types(server))
        finally:
            server.stop()
