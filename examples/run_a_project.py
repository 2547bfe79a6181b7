"""Copy a folder in, build it under limits, and fetch what the build made."""

import sys
import tempfile
from pathlib import Path

from sandbank import Sandbox

with tempfile.TemporaryDirectory() as folder, Sandbox.create(memory="512 MiB", cpus=1) as box:
    project = Path(folder)
    (project / "area.py").write_text("def area(width, height):\n    return width * height\n")

    box.files.upload(project, "project", exclude=[".venv/", "*.log"])
    result = box.run(
        "python3 -m compileall .", cwd="project", timeout=60, on_stdout=sys.stdout.write
    )
    if result.exit_code != 0:
        sys.exit(result.stderr)

    box.files.download("project/__pycache__", project / "built")
    for path in (project / "built").iterdir():
        print("fetched", path.name)
