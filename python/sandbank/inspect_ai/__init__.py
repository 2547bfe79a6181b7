"""Sandbank as a sandbox provider for Inspect AI, which finds it by its entry point.

Task(dataset, solver, sandbox="sandbank")
"""

from sandbank.inspect_ai._config import SandbankConfig
from sandbank.inspect_ai._environment import SandbankSandboxEnvironment

__all__ = ["SandbankConfig", "SandbankSandboxEnvironment"]
