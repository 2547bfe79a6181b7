"""What goes wrong between a client and the server, and what every SDK must make of it.

tests/files/test_cuts.py plays each scenario through the proxy, with Python and with TypeScript.
Each SDK has its own spelling of the actions: there, and in typescript/test/actions.mjs.
"""

from dataclasses import dataclass, field

from support.data import MIB, noise

LARGE = noise(24 * MIB)
MEDIUM = LARGE[:MIB]
RECORD = b"r" * 3000
OLD, NEW = b"o" * 48 * MIB, b"n" * 48 * MIB


@dataclass
class Scenario:
    name: str
    action: str
    traps: list
    """Each is a method of the proxy, and its arguments."""
    data: bytes = b""
    """The local file `data`, which actions send."""
    before: bytes | None = None
    """The sandbox's file `f`, which actions read and write."""
    options: dict = field(default_factory=dict)
    meanwhile: tuple = ()
    """Once the first trap has sprung: "cancel", "cut", or a way to overwrite `f` with NEW."""
    errors: tuple = (None,)
    """The call ends in one of these: the name of an error, "cancelled", or None."""
    after: bytes | None = None
    """`f` after a success, if that changes it. A failure leaves it as it was."""
    happens: bool = False
    """`after` holds despite the error."""
    copies: tuple = (b"old",)
    """The local file `copy` ends as one of these."""
    most_sent: float = float("inf")
    most_received: float = float("inf")


def cut(pattern, **where):
    return "cut", pattern, where


def hold(pattern, **where):
    return "hold", pattern, where


BRIEF = {"timeout": 0.5}
STAGES = [{"request_bytes": count} for count in (0, 40, 2000)]
STAGES += [{"reply_bytes": count} for count in (0, 40)]
ONCE = {
    "append": b"PUT",
    "batch": b"/batch",
    "import": b"/tar",
    "run": b"/commands/run",
    "start": b"/commands",
}

SCENARIOS = [
    Scenario(
        "an upload resumes where it broke",
        "upload",
        [cut(b"PATCH", request_bytes=8 * MIB)] * 2 + [cut(b"PATCH", reply_bytes=0)],
        data=LARGE,
        after=LARGE,
        # Starting over would repeat 16 MiB. Resuming repeats what the sockets held, which varies.
        most_sent=len(LARGE) + 15 * MIB,
    ),
    Scenario(
        "a stream resumes without being read twice",
        "stream",
        [cut(b"PATCH", request_bytes=MIB)],
        data=LARGE,
        after=LARGE,
    ),
    *(
        Scenario(
            f"{action} resumes where it broke",
            action,
            [cut(b"/content", reply_bytes=8 * MIB)] * 2,
            before=LARGE,
            copies=(LARGE,),
            most_received=len(LARGE) + MIB,
        )
        for action in ("download", "read", "open")
    ),
    *(
        Scenario(
            f"a download never mixes versions: {', '.join(meanwhile)}",
            "download",
            [hold(b"/content", reply_bytes=MIB)],
            before=OLD,
            meanwhile=meanwhile,
            after=NEW,
            copies=(OLD, NEW),
        )
        for how in ("in_place", "replace")
        for meanwhile in [(how,), (how, "cut")]
    ),
    Scenario(
        "a failed download leaves the local file",
        "download",
        [cut(b"/content", reply_bytes=MIB, then_refuse=True)],
        before=LARGE,
        options=BRIEF,
        errors=("Unavailable",),
    ),
    *(
        Scenario(
            f"half a write and a hang-up: {how}",
            "write",
            [cut(b"PUT", request_bytes=MIB // 2, then_refuse=True)],
            data=MEDIUM,
            before=RECORD,
            options=BRIEF | {"overwrite": how},
            errors=("Unavailable", "OutcomeUnknown"),
        )
        for how in ("in_place", "replace")
    ),
    *(
        Scenario(
            f"{action} takes effect once: {stage}",
            action,
            [cut(route, **stage)],
            data=RECORD,
            after=RECORD,
            # The caller's stream cannot be read again, so the client can only say that it failed.
            errors=(None, "Unavailable")
            if action == "import" and "request_bytes" in stage
            else (None,),
        )
        for action, route in ONCE.items()
        for stage in STAGES
    ),
    *(
        Scenario(
            f"a commit, move, removal or create takes effect once: {stage}",
            "shuffle",
            [
                cut(route, **stage)
                for route in (b"/commit", b"/rename", b"/remove", b"POST /api/v1/sandboxes ")
            ],
            after=b"once",
        )
        for stage in ({"request_bytes": 0}, {"reply_bytes": 0})
    ),
    Scenario(
        "a lost reply that was an error is that error",
        "write",
        [cut(b"PUT", reply_bytes=0)],
        before=RECORD,
        options={"overwrite": "never"},
        errors=("AlreadyExists",),
    ),
    Scenario(
        "a lost reply that cannot be settled is unknown",
        "append",
        [cut(b"PUT", reply_bytes=0, then_refuse=True)],
        data=RECORD,
        options=BRIEF,
        errors=("OutcomeUnknown",),
        after=RECORD,
        happens=True,
    ),
    Scenario(
        "output comes whole and once",
        "cat",
        [cut(b"/commands/run", reply_bytes=100_000), cut(b"/output", reply_bytes=100_000)],
        before=MEDIUM,
        copies=(MEDIUM,),
    ),
    Scenario(
        "a watch goes on from its cursor",
        "watch",
        [cut(b"/watch", reply_bytes=1000)],
        copies=(" ".join(map(str, range(30))).encode(),),
    ),
    Scenario(
        "a folder travels again, each way",
        "folders",
        [
            cut(b"/tar", request_bytes=MIB // 2),
            cut(b"/tar", reply_bytes=0),
            cut(b"/tar", reply_bytes=MIB // 2),
        ],
        data=MEDIUM,
        copies=(MEDIUM,),
    ),
    *(
        Scenario(
            f"{ending} ends {action}",
            action,
            [trap],
            data=data,
            before=LARGE if action == "download" else RECORD,
            options=BRIEF if ending == "idleness" else {},
            meanwhile=("cancel",) if ending == "a cancel" else (),
            errors=("Timeout" if ending == "idleness" else "cancelled",),
        )
        for ending in ("idleness", "a cancel")
        for action, data, trap in [
            ("download", b"", hold(b"/content", reply_bytes=MIB)),
            ("upload", LARGE, hold(b"PATCH", request_bytes=MIB)),
            ("write", MEDIUM, hold(b"PUT", request_bytes=MIB // 2)),
        ]
    ),
    Scenario(
        "a cancel ends a command whose start was not heard of",
        "sleep",
        [hold(b"/commands/run", reply_bytes=0)],
        meanwhile=("cancel",),
        errors=("cancelled",),
    ),
]
