"""Sandboxes for AI agents, on your own machines.

from sandbank import Sandbox

with Sandbox.create() as box:
    box.files.write("hello.py", "print('hello')")
    print(box.run("python3 hello.py").stdout)
"""

from typing import TYPE_CHECKING

from sandbank import errors
from sandbank._code import CodeContext, CodeError, CodeResult, Contexts, Execution
from sandbank._commands import Command, OutputStream
from sandbank._files import Files
from sandbank._handles import FileReader, FileWriter, TextFileWriter
from sandbank._history_types import (
    Change,
    GcReport,
    LogEntry,
    Noise,
    ProcessInfo,
    RestoreReport,
    Snapshot,
    VerifyReport,
)
from sandbank._images import ImageInfo, Images
from sandbank._mounts import (
    AzureBlobMount,
    BoxMount,
    Conflict,
    GCSMount,
    Mount,
    MountInfo,
    PendingChange,
    R2Mount,
    S3Mount,
)
from sandbank._native import VERSION as _VERSION
from sandbank._network import Network, NetworkInfo, PortInfo, Refusal
from sandbank._readable_files import ReadableFiles
from sandbank._sandbox import Sandbox
from sandbank._secrets import Secret
from sandbank._services import Service, ServiceInfo, ServiceState
from sandbank._settings import Metrics
from sandbank._storage_types import DiskUsage, ItemUsage, Kept, PruneReport
from sandbank._store import Store
from sandbank._types import (
    ChangeKind,
    CommandInfo,
    CommandResult,
    EventKind,
    FileEvent,
    FileInfo,
    FileKind,
    Grant,
    LogKind,
    NoiseKind,
    OnTimeout,
    Output,
    OutputKind,
    SandboxInfo,
    SandboxState,
    SecretInfo,
    Skipped,
    TransferReport,
    VolumeMount,
)
from sandbank._volumes import Volume, VolumeInfo
from sandbank._watch import Watch

__version__ = _VERSION

__all__ = [
    "AsyncCommand",
    "AsyncContexts",
    "AsyncFile",
    "AsyncFiles",
    "AsyncImages",
    "AsyncOutputStream",
    "AsyncReadableFiles",
    "AsyncSandbox",
    "AsyncStore",
    "AsyncVolume",
    "AsyncWatch",
    "AzureBlobMount",
    "BoxMount",
    "Change",
    "ChangeKind",
    "CodeContext",
    "CodeError",
    "CodeResult",
    "Command",
    "CommandInfo",
    "CommandResult",
    "Conflict",
    "Contexts",
    "DiskUsage",
    "EventKind",
    "Execution",
    "FileEvent",
    "FileInfo",
    "FileKind",
    "FileReader",
    "FileWriter",
    "Files",
    "GCSMount",
    "GcReport",
    "Grant",
    "ImageInfo",
    "Images",
    "ItemUsage",
    "Kept",
    "LogEntry",
    "LogKind",
    "Metrics",
    "Mount",
    "MountInfo",
    "Network",
    "NetworkInfo",
    "Noise",
    "NoiseKind",
    "OnTimeout",
    "Output",
    "OutputKind",
    "OutputStream",
    "PendingChange",
    "PortInfo",
    "ProcessInfo",
    "PruneReport",
    "R2Mount",
    "ReadableFiles",
    "Refusal",
    "RestoreReport",
    "S3Mount",
    "Sandbox",
    "SandboxInfo",
    "SandboxState",
    "Secret",
    "SecretInfo",
    "Service",
    "ServiceInfo",
    "ServiceState",
    "Skipped",
    "Snapshot",
    "Store",
    "TextFileWriter",
    "TransferReport",
    "VerifyReport",
    "Volume",
    "VolumeInfo",
    "VolumeMount",
    "Watch",
    "errors",
]

if TYPE_CHECKING:
    from sandbank._async import (
        AsyncCommand,
        AsyncContexts,
        AsyncFiles,
        AsyncImages,
        AsyncReadableFiles,
        AsyncSandbox,
        AsyncStore,
    )
    from sandbank._async_handles import AsyncFile, AsyncOutputStream, AsyncWatch
    from sandbank._async_volumes import AsyncVolume
else:

    def __getattr__(name: str) -> object:
        # Loaded at first use: asyncio takes longer to import than all the rest.
        if name not in __all__:
            raise AttributeError(f"module 'sandbank' has no attribute {name!r}")
        from sandbank import _async, _async_volumes

        return getattr(_async_volumes if name == "AsyncVolume" else _async, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
