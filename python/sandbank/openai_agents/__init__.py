"""Sandbank as a sandbox provider for the OpenAI Agents SDK.

config = RunConfig(sandbox=SandboxRunConfig(client=SandbankSandboxClient()))
"""

import importlib.metadata

# A provider overrides private hooks, which change between the SDK's minor releases.
_RELEASE = "0.28"

try:
    _installed = importlib.metadata.version("openai-agents")
except importlib.metadata.PackageNotFoundError:
    _installed = "not installed"
if not _installed.startswith(f"{_RELEASE}."):
    raise ImportError(
        f"sandbank.openai_agents needs openai-agents {_RELEASE}, and it is {_installed}; "
        "run: pip install 'sandbank[openai-agents]'",
        name="agents",
    )

from sandbank.openai_agents._client import SandbankSandboxClient  # noqa: E402
from sandbank.openai_agents._session import SandbankSandboxSession  # noqa: E402
from sandbank.openai_agents._snapshot import SandbankSnapshot, SandbankSnapshotSpec  # noqa: E402
from sandbank.openai_agents._state import (  # noqa: E402
    SandbankSandboxClientOptions,
    SandbankSandboxSessionState,
)
from sandbank.openai_agents._wrapper import SandbankSession  # noqa: E402

__all__ = [
    "SandbankSandboxClient",
    "SandbankSandboxClientOptions",
    "SandbankSandboxSession",
    "SandbankSandboxSessionState",
    "SandbankSession",
    "SandbankSnapshot",
    "SandbankSnapshotSpec",
]
