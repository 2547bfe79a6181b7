"""Connections out of a sandbox and into it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from sandbank._options import several
from sandbank._types import Reply, _time
from sandbank.errors import InvalidArgument


@dataclass(frozen=True)
class Network:
    """Where a sandbox may connect. An entry is an address, a CIDR, a name, or `*.` and a name.

    No entry opens what the server keeps closed.
    """

    enabled: bool = True
    allow: Sequence[str] | None = None
    """If given, nothing else is allowed."""
    deny: Sequence[str] = ()
    """This wins over `allow`."""


@dataclass(frozen=True)
class Refusal:
    """A connection or a look-up that was not let out."""

    at: datetime
    """When it last happened."""
    target: str
    reason: str
    count: int


@dataclass(frozen=True)
class NetworkInfo:
    enabled: bool
    allow: list[str] | None
    deny: list[str]
    refusals: list[Refusal]
    """The latest, oldest first, since the server started."""
    contacted: list[str]
    """The latest hosts that it has contacted since the server started, sorted."""


@dataclass(frozen=True)
class PortInfo:
    port: int
    public: bool
    url: str
    """Scheme and host, with no token and no final slash."""
    token: str = field(repr=False)
    """Good for this port alone, as the header, query parameter or cookie `sandbank-token`."""


def network_request(network: Network | bool) -> dict[str, object]:
    if isinstance(network, bool):
        return {"enabled": network}
    if not isinstance(network, Network):
        raise TypeError(f"network takes a Network or a bool, not {type(network).__name__}")
    # None would be left out of the request, which turns the network on.
    if not isinstance(network.enabled, bool):
        raise TypeError(f"enabled takes a bool, not {type(network.enabled).__name__}")
    allow = None if network.allow is None else several("allow", network.allow)
    return {"enabled": network.enabled, "allow": allow, "deny": several("deny", network.deny)}


def network_info(reply: Reply) -> NetworkInfo:
    refusals = [
        Refusal(_time(each["at_ms"]), each["target"], each["reason"], each["count"])
        for each in reply["refusals"]
    ]
    return NetworkInfo(
        reply["enabled"], reply["allow"], reply["deny"], refusals, reply["contacted"]
    )


def checked_port(port: int) -> int:
    if not 1 <= port <= 65535:
        raise InvalidArgument(f"a port is from 1 to 65535, not {port}")
    return port


def port_info(reply: Reply) -> PortInfo:
    return PortInfo(reply["port"], reply["public"], reply["url"], reply["token"])
