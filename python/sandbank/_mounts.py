"""Buckets to show as folders. The server holds their keys, which never enter a sandbox."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import ClassVar

from sandbank._options import encode_path
from sandbank._types import AnyPath, Reply, _optional_path, _path

_URLS = ("endpoint_url", "endpoint", "custom_domain")


@dataclass(frozen=True, repr=False, kw_only=True)
class Mount:
    """What all kinds of mount share. Their `repr` leaves keys out."""

    _kind: ClassVar[str]

    profile: str | None = None
    """A profile in the server's config, which gives the keys and the endpoint."""
    refresh: float | str | None = None
    """Seconds within which others' changes to the bucket show."""
    cache_size: int | str | None = None
    """Room on the server's disk for reads and pending uploads: bytes, or text like "2 GiB"."""

    def __repr__(self) -> str:
        shown = []
        for one in sorted(fields(self), key=lambda one: bool(one.kw_only)):
            if (value := getattr(self, one.name)) is not None:
                url_has_key = one.name in _URLS and not set("@?").isdisjoint(str(value))
                shown.append(f"{one.name}={value if one.repr and not url_has_key else '***'!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class S3Mount(Mount):
    """Amazon S3, or any store with its API. With no keys and no profile, it is anonymous."""

    _kind = "s3"

    bucket: str
    prefix: str | None = None
    endpoint_url: str | None = None
    region: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    read_only: bool = True
    _: KW_ONLY
    session_token: str | None = field(default=None, repr=False)
    s3_provider: str = "AWS"
    """Any but "AWS" needs an endpoint, and gives `force_path_style` that provider's default."""
    force_path_style: bool | None = None
    """Name the bucket in the path and not the host. The default with an `endpoint_url`."""
    requester_pays: bool = False


@dataclass(frozen=True, repr=False)
class R2Mount(Mount):
    """Cloudflare R2."""

    _kind = "r2"

    bucket: str
    account_id: str | None = None
    _: KW_ONLY
    prefix: str | None = None
    custom_domain: str | None = None
    """The URL of the S3 API, in place of the account's own."""
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    read_only: bool = True


@dataclass(frozen=True, repr=False)
class GCSMount(Mount):
    """Google Cloud Storage, with HMAC keys, a service account or a token."""

    _kind = "gs"

    bucket: str
    prefix: str | None = None
    _: KW_ONLY
    endpoint_url: str | None = None
    region: str | None = None
    access_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    service_account_file: str | os.PathLike[str] | None = field(default=None, repr=False)
    """A file on this machine, which is read at each mount."""
    service_account_credentials: str | None = field(default=None, repr=False)
    """The JSON that such a file holds."""
    access_token: str | None = field(default=None, repr=False)
    read_only: bool = True


@dataclass(frozen=True, repr=False)
class AzureBlobMount(Mount):
    """Azure Blob Storage, with the account's key or a shared access signature."""

    _kind = "az"

    account: str | None = None
    """A profile may give it instead."""
    container: str | None = None
    """Required."""
    _: KW_ONLY
    prefix: str | None = None
    endpoint: str | None = None
    account_key: str | None = field(default=None, repr=False)
    sas_token: str | None = field(default=None, repr=False)
    identity_client_id: str | None = field(default=None, repr=False)
    """A managed identity of the server's machine, which only a profile can allow."""
    read_only: bool = True


@dataclass(frozen=True, repr=False)
class BoxMount(Mount):
    """A folder in Box."""

    _kind = "box"

    path: str | None = None
    """Below the root folder."""
    _: KW_ONLY
    root_folder_id: str | None = None
    endpoint_url: str | None = None
    box_sub_type: str | None = None
    """Whom an app signs in as: "user" or "enterprise"."""
    impersonate: str | None = None
    owned_by: str | None = None
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    access_token: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    """The JSON of an OAuth token, with its refresh token."""
    box_config_file: str | os.PathLike[str] | None = field(default=None, repr=False)
    """An app's settings, in a file on this machine, which is read at each mount."""
    config_credentials: str | None = field(default=None, repr=False)
    """The JSON that such a file holds."""
    read_only: bool = True


def mount_request(path: AnyPath, mount: Mount) -> dict[str, object]:
    if not isinstance(mount, Mount) or type(mount) is Mount:
        raise TypeError(
            "a mount must be an S3Mount, R2Mount, GCSMount, AzureBlobMount or BoxMount, "
            f"not a {type(mount).__name__}"
        )
    given = {}
    for one in fields(mount):
        value = getattr(mount, one.name)
        name = "prefix" if one.name == "path" else one.name
        given[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return {"path": encode_path(path), "kind": mount._kind, "fields": given}


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingChange:
    path: str
    error: str | None
    """Why the last try to upload it failed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Conflict:
    """Another writer changed the object at `path` first. It keeps that writer's content."""

    path: str
    kept_as: str | None
    """Where the sandbox's content is. None if the sandbox had removed or moved the file."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MountInfo:
    path: str
    url: str
    profile: str | None
    read_only: bool
    refresh: float
    cache_size: int
    pending_count: int
    """The changes that are not in the bucket yet."""
    pending_bytes: int
    pending: list[PendingChange]
    """The first 1,000 of them, those with an error first."""
    conflicts: list[Conflict]
    """Those that no flush has reported yet."""


def mount_info(reply: Reply) -> MountInfo:
    return MountInfo(
        path=_path(reply["path"]),
        url=reply["url"],
        profile=reply["profile"],
        read_only=reply["read_only"],
        refresh=reply["refresh"],
        cache_size=reply["cache_size"],
        pending_count=reply["pending_count"],
        pending_bytes=reply["pending_bytes"],
        pending=[
            PendingChange(path=_path(one["path"]), error=one["error"]) for one in reply["pending"]
        ],
        conflicts=[
            Conflict(path=_path(one["path"]), kept_as=_optional_path(one["kept_as"]))
            for one in reply["conflicts"]
        ],
    )
