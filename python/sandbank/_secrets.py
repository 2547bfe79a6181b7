"""Keys that a sandbox can use but not read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from sandbank._options import several


class Secret:
    """A value that the server puts in place of its placeholder, in HTTPS requests to `hosts`.

    A host is a name, or `*.` and a name.
    """

    # Not a dataclass, whose fields loggers and test runners print.
    __slots__ = ("_value", "hosts")

    def __init__(self, value: str, hosts: Iterable[str]) -> None:
        if not isinstance(value, str):
            raise TypeError(f"a secret's value must be text, not {type(value).__name__}")
        self._value = value
        self.hosts: list[str] = several("hosts", hosts)

    def __repr__(self) -> str:
        return f"Secret(***, hosts={self.hosts!r})"


def secret_requests(secrets: Mapping[str, Secret | None] | None) -> dict[str, object]:
    requests: dict[str, object] = {}
    for name, secret in dict(secrets or {}).items():
        if secret is not None and not isinstance(secret, Secret):
            raise TypeError(f"secrets[{name!r}] must be a Secret(value, hosts=[...])")
        requests[name] = secret and {"value": secret._value, "hosts": secret.hosts}
    return requests
