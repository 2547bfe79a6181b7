import os
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target"))
KERNELS = TARGET / "tools/kernels"
