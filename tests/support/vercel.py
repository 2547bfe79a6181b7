"""Vercel's SDK, pointed at a server of the tests' and unable to reach any other."""

import contextlib
import os
import secrets

import httpx2
import pytest
from vercel import sandbox
from vercel.sandbox import sync
from vercel.sandbox._internal import options

from support.waiting import PATIENCE


@contextlib.contextmanager
def confined():
    """Outside a session and on a fresh thread, the SDK would call vercel.com."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("VERCEL_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("VERCEL_TELEMETRY_DISABLED", "1")
        patch.setattr(options, "DEFAULT_SANDBOX_API_BASE_URL", "nowhere://")
        for name in [
            "_resolve_default_sandbox_credentials",
            "_default_sandbox_credentials_factory",
        ]:
            patch.setattr(options, name, lambda: pytest.fail("the SDK has no server"))
        yield


class Project:
    """A project of its own on `server`. `url` may be that of a proxy."""

    def __init__(self, server, *, url=None, key=None, name=None):
        self.server, self.id = server, name or f"prj_{secrets.token_hex(4)}"
        self.url = f"{url or server.url}/vercel"
        self.credentials = sandbox.SandboxCredentials(key or server.key, "team", self.id)

    def name(self, stem):
        """Names are unique on the whole server."""
        return f"{stem}-{self.id}"

    def client(self, **more):
        settings = sync.SandboxServiceOptions(
            base_url=self.url, credentials_factory=lambda: self.credentials
        )
        return contextlib.closing(sync.SyncSandboxClient.create(options=settings, **more))

    def async_options(self):
        async def credentials():
            return self.credentials

        return sandbox.SandboxServiceOptions(base_url=self.url, credentials_factory=credentials)

    def http(self):
        """For what the SDK never sends."""
        headers = {"authorization": f"Bearer {self.credentials.token}"}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=PATIENCE, verify=False)

    @contextlib.contextmanager
    def tidy_client(self, **more):
        """A client whose sandboxes and drives are deleted afterwards."""
        with confined(), self.client(**more) as client:
            yield client
            for box in list(client.query_sandboxes()):
                box.destroy(delete_orphan_snapshots=True)
            for drive in list(client.query_drives(query=sync.DriveQueryByName())):
                if drive.name.endswith(self.id):
                    drive.delete()


def sh(box, script, **options):
    return box.run_process("sh", ["-c", script], capture_output=True, check=True, **options).stdout


@contextlib.contextmanager
def refused(status, code, match=None):
    with pytest.raises(sandbox.SandboxApiError, match=match) as caught:
        yield
    assert (caught.value.status_code, caught.value.code) == (status, code)
