"""Each instruction means what it does to Docker."""

import bz2
import gzip
import io
import lzma
import os
import re
import subprocess
from pathlib import Path

import pytest

from sandbank import Store, errors
from support import wait_until
from support.data import member, sh, tar_of
from support.images import (
    ARCHITECTURE,
    Image,
    busybox_layer,
    folder,
    hard_link,
    saved_by_new_docker,
    symlink,
)


def test_an_image_has_the_files_and_the_settings(project, server):
    project.write({"src/main.sh": "echo hello"})
    image = project.build("""
        # syntax=docker/dockerfile:1.7
        FROM busybox:1
        MAINTAINER Ann <ann@example.org>
        LABEL version="1 0" org.example.kind=test
        RUN echo "$(id -un) $(pwd) $HOME $FROM_BASE" >/first
        USER app
        WORKDIR /srv
        WORKDIR app/../code
        ENV GREETING="hello world" PATH=/opt/bin:$PATH
        COPY src/ .
        RUN ["sh", "-c", "id -un >who"]
        EXPOSE 80/tcp
        VOLUME ["/data"]
        HEALTHCHECK --interval=5s CMD true
        STOPSIGNAL SIGINT
        ENTRYPOINT ["sh", "-c"]
        CMD ["echo $GREETING >served; sleep 600"]
    """)
    assert "[1/16] FROM busybox:1\n" in project.log and "has no effect" in project.log
    labels = server.call("GET", f"/api/v1/snapshots/{image.id}").json()["metadata"]
    assert (labels["version"], labels["maintainer"]) == ("1 0", "Ann <ann@example.org>")
    with server.create(f"{project.name}:latest", entrypoint=True) as box:
        assert (box.info().user, box.info().cwd) == ("app", "/srv/code")
        said = sh(
            box, "cat /first who served; sh main.sh; echo $PATH; stat -c '%n %u' . main.sh /data"
        )
        assert said.splitlines() == [
            *[
                "root / /root yes",
                "app",
                "hello world",
                "hello",
                "/opt/bin:/bin:/home/app/.local/bin",
            ],
            *[". 77", "main.sh 0", "/data 0"],
        ]


WORDS = {
    "$A-${A}x": "a.b.c-a.b.cx",
    "${NONE:-d} ${EMPTY:-d} ${EMPTY-d}.": "d d .",
    "${A:+y}${EMPTY:+y}${EMPTY+z}${NONE+y}": "yz",
    "${NONE:-${A:+${FROM_BASE}}}": "yes",
    "${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x}": "b.c c a.b a a.b.c",
    "${A/./-} ${A//./-} ${A/?./}": "a-b.c a-b-c b.c",
    r"\$A \"q\" \n 5$": r'$A "q" \n 5$',
}


def test_variables_are_expanded(project, server):
    lines = "\n".join(f'ENV W{n}="{word}"' for n, word in enumerate(WORDS))
    image = project.build(
        f"""ARG TAG=0 UNSEEN=1
ARG BASE=busybox:$TAG
FROM --platform=$BUILDPLATFORM $BASE
ARG TAG TARGETARCH A=a.b.c EMPTY= FROM_BASE=no
{lines}
ENV OLD style,  with 'a $A'
ENV X=1 Y=${{X}}. Z=a\\ b
RUN echo "$TAG $TARGETARCH $UNSEEN$TARGETOS$FROM_BASE $HTTP_PROXY" >/args
""",
        args={"TAG": "1", "HTTP_PROXY": "proxy", "TYPO": "1"},
    )
    env = Store(**server.access).get(image.id).env
    assert [env[f"W{n}"] for n in range(len(WORDS))] == list(WORDS.values())
    assert (env["OLD"], env["Y"], env["Z"]) == ("style,  with a $A", ".", "a b")
    assert project.sh("cat /args; echo $A$TAG$HTTP_PROXY") == f"1 {ARCHITECTURE} yes proxy"
    assert "no ARG takes the value of TYPO" in project.log


SCRIPTS = """\
FROM busybox:1
ARG WHO=world
WORKDIR /out
RUN echo one \\
    # café

    two >joined
RUN <<EOF
# Not a comment of the Dockerfile's.
echo $WHO >plain \\

EOF
RUN cat <<A >first && cat <<-'B' >second
$WHO
A
\t$WHO
\tB
RUN cat > spaced << 'END'
FROM here
END
RUN echo $((1 << 4)) "<<EOF" >shift
RUN <<EOF
#!/bin/awk -f
BEGIN { print "awk" > "shebang" }
EOF
COPY <<one <<"two" ./
"$WHO" \\$WHO \\n
one
$WHO
two
COPY --chmod=755 <<EOF /out/named
echo named
EOF
SHELL ["/bin/env", "VIA=shell", "sh", "-c"]
run echo $VIA >via
"""


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPTS.encode(),
        SCRIPTS.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPTS.encode("utf-16"),
        SCRIPTS.rstrip().encode("latin-1"),
    ],
    ids=["plain", "windows", "utf-16", "latin-1"],
)
def test_commands_and_here_documents_however_the_file_was_saved(project, saved):
    project.write({"Dockerfile": saved})
    project.build()
    said = project.sh("cat joined plain first second spaced shift shebang one two via; ./named")
    assert said.splitlines() == [
        *["one two", "world", "world", "$WHO", "FROM here", "16 <<EOF", "awk"],
        *['"world" $WHO \\n', "$WHO", "shell", "named"],
    ]


def test_a_here_document_may_stand_apart_from_its_marker(project):
    project.build("FROM busybox:1\nRUN << EOF\necho 1 >/a\nEOF\nRUN <<- 'E'\n\techo 2 >>/a\nE\n")
    assert project.sh("cat /a") == "1\n2"


@pytest.mark.parametrize("none", ["[]", '[""]'])
def test_an_entrypoint_can_be_cleared(project, server, none):
    project.build(f"""
        FROM busybox:1 AS first
        ENTRYPOINT ["false"]
        FROM first
        ENTRYPOINT {none}
        CMD ["sh", "-c", "touch /tmp/ran; sleep 600"]
    """)
    with server.create(project.name, entrypoint=True) as box:
        wait_until(lambda: box.files.exists("/tmp/ran"), "the command to run")


def test_a_build_has_its_bases_home(project):
    base = Image(busybox_layer(), Env=["HOME=/opt/app"])
    project.images.import_archive(io.BytesIO(saved_by_new_docker("homely:1", base)))
    project.build("FROM homely:1\nENV DATA=$HOME/data\nRUN echo $HOME >/home-then\n")
    said = project.sh("echo $DATA $HOME; cat /home-then").split()
    assert said == ["/opt/app/data", "/home/user", "/opt/app"]


def test_another_escape_character(project):
    project.build("# escape=`\nFROM busybox:1\nENV A=c:\\dir `\n    B=`$A\n")
    assert project.sh('printf "%s" "$A $B"') == "c:\\dir $A"


def test_copy(project):
    project.write(dict.fromkeys(["a.txt", "b.txt", "with space", "d/x", "d/e/y.log", "d/e/z"], "1"))
    (project.folder / "link").symlink_to("/d/x")
    (project.folder / "d/out").symlink_to("/etc/passwd")
    os.link(project.folder / "d/x", project.folder / "d/same")
    project.folder.chmod(0o700)
    project.build("""
        FROM busybox:1
        WORKDIR /out
        COPY *.txt none-* wild/
        COPY a.txt renamed
        COPY b.txt wild
        COPY ["with space", "./"]
        COPY --link ../link followed
        COPY --exclude=**/*.log d tree
        COPY --parents d/./e/*.log **/z kept/
        COPY --chown=app --chmod=640 a.txt /owned/a
        COPY --chown=5:staff --chmod=u=rwX,go= d /owned/d
        COPY . /all
        COPY d/x /bin/
    """)
    assert project.files("/out") == [
        *["followed", "kept/d/e/z", "kept/e/y.log", "renamed", "tree/e/z", "tree/out"],
        *["tree/same", "tree/x", "wild/a.txt", "wild/b.txt", "with space"],
    ]
    paths = "/owned /owned/a /owned/d/e /owned/d/x /all"
    said = project.sh(f"stat -c '%u:%g %a' {paths}; stat -c %h tree/x", user="root")
    assert said.split("\n") == ["77:78 755", "77:78 640", "5:50 700", "5:50 600", "0:0 755", "2"]
    said = project.sh("readlink tree/out; readlink /bin; cat followed /usr/bin/x")
    assert said.split() == ["/etc/passwd", "usr/bin", "11"]


IGNORE = "\ufeff# notes\r\n*.md\r\n!README.md\r\n/build/\r\n!build/keep/*.so\r\n**/*.pyc\r\n.*\r\n"
TREE = ["a.md", "README.md", "doc/b.md", "build/x", "build/keep/l.so", "build/keep/l.o", ".env"]


def test_dockerignore(project, server):
    project.write(dict.fromkeys([*TREE, "p/q/m.pyc", "build/more/y"], ""))
    project.write({".dockerignore": IGNORE})
    project.build("FROM busybox:1\nCOPY . /out\n")
    assert project.files("/out") == ["Dockerfile", "README.md", "build/keep/l.so", "doc/b.md"]
    assert project.sh("ls /out/build") == "keep"
    store = Store(**server.access)
    sent = store.files([one for one in store.list(all=True) if one.image == "host"][-1])
    assert sent.exists("README.md") and not sent.exists(".env")
    with pytest.raises(errors.BuildFailed, match=r"line 2.*dockerignore leaves it out"):
        project.build("FROM busybox:1\nCOPY a.md /out\n")

    project.write({"ci/Dev": "FROM busybox:1\nCOPY . /out\n", "ci/Dev.dockerignore": "*\n!a.md"})
    project.build(dockerfile="ci/Dev")
    assert project.files("/out") == ["a.md"]


def test_add_unpacks_tars_and_copy_does_not(project):
    tar = tar_of(
        folder("./"),
        member("./d/f", b"text", uid=77, gid=78, mode=0o4750),
        hard_link("./d/g", "./d/f"),
        symlink("./up", "../../.."),
    )
    packed = {
        "a.tar": tar,
        "b": gzip.compress(tar),
        "c": lzma.compress(tar),
        "d": bz2.compress(tar),
    }
    project.write(packed | {"not.tar.gz": gzip.compress(b"text")})
    lines = "".join(f"ADD {name} /out/{name[0]}\n" for name in packed)
    project.build(f"FROM busybox:1\n{lines}ADD not.tar.gz /out/\nCOPY a.tar /out/\n")
    unpacked = [f"{top}/{name}" for top in "abcd" for name in ["d/f", "d/g", "up"]]
    assert project.files("/out") == ["a.tar", *unpacked, "not.tar.gz"]
    assert project.sh("stat -c '%u:%g %a %h %s' /out/c/d/g") == "77:78 4750 2 4"
    project.write({"a.tar": tar_of(member("../escape"))})
    with pytest.raises(errors.BuildFailed, match=r"line 2.*outside"):
        project.build()


STAGES = """
    FROM busybox:1 AS Tools
    ARG KIND=tool
    ENV INHERITED=yes
    RUN mkdir /made && echo $KIND >/made/tool && chown 77 /made/tool

    FROM Not/An/Image! AS unused
    RUN exit 1

    FROM scratch AS files
    COPY --from=tools /made /only/

    FROM tools AS test
    RUN echo $KIND $INHERITED >/tested

    FROM host
    COPY --from=files / /
    COPY --from=0 /made/tool /by-number
    COPY --from=busybox:1 /bin/busybox /usr/local/bin/
    RUN python3 -c 'print(6 * 7)' >/answer
"""


def test_stages(project):
    project.build(STAGES)
    assert "unused" not in project.log and "tested" not in project.log
    said = project.sh(
        "cat /only/tool /by-number /answer; /usr/local/bin/busybox stat -c %u /only/tool;"
        "test ! -e /made && id -u nobody"
    )
    assert said.split() == ["tool", "tool", "42", "77", "65534"]
    project.build(target="test")
    assert project.sh("cat /tested") == "tool yes"
    with pytest.raises(errors.InvalidArgument, match="no stage named"):
        project.build(target="other")


def test_scratch_and_a_template_are_bases(project, server):
    project.write({"root.tar": busybox_layer()})
    project.build("FROM scratch\nADD root.tar /\nRUN echo alive >/said\n")
    with server.create(project.name, user="root", env={"KEPT": "1"}, network=False) as box:
        box.snapshot("taken")
    project.build("FROM taken\nRUN echo $KEPT >>/said\n")
    with server.create(project.name) as box:
        assert sh(box, "cat /said; id -un; echo $KEPT").split() == ["alive", "1", "root", "1"]
        assert not box.network().enabled


def account_tools():
    tools = ["/usr/sbin/useradd", "/usr/sbin/groupadd"]
    needed = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *tools], text=True))
    return {f"tools{path}": Path(path).read_bytes() for path in {*tools, *needed}}


def test_a_dockerfile_can_take_the_id_1000(project):
    project.write(account_tools())
    project.build("""
        FROM busybox:1
        COPY --chmod=755 tools /
        RUN /usr/sbin/groupadd -g 1000 dev && /usr/sbin/useradd -u 1000 -g dev dev
        RUN touch /file && chown user:user /file
        USER dev
    """)
    assert project.sh("id -un; id -u user; stat -c %u /file").split() == ["dev", "1000", "1000"]


def test_without_sudo_a_second_name_for_user_is_told(project, server):
    project.write(account_tools())
    project.build("""
        FROM busybox:1
        COPY --chmod=755 tools /
        RUN /usr/sbin/groupadd -g 1000 grader && /usr/sbin/useradd -u 1000 -g grader grader
    """)
    with pytest.warns(UserWarning, match="user is a second name for grader"):
        server.create(project.name, sudo=False).delete()


@pytest.mark.parametrize("name", ["dev", "user"])
def test_a_script_can_take_the_id_or_the_name(project, name):
    project.write({"setup": f"/usr/sbin/useradd -u 1000 {name}\n", **account_tools()})
    project.build(f"""
        FROM busybox:1
        COPY --chmod=755 tools setup /
        RUN sh /setup
        USER {name}
    """)
    assert project.sh("id -un; id -u; id -u user").split() == [name, "1000", "1000"]


def test_hiding_the_account_leaves_no_trace(project, server):
    image = project.build("FROM busybox:1\nRUN hostname >/a\nRUN hostname | cmp /a\n")
    with server.create("busybox:1") as box:
        changes = Store(**server.access).diff(box.snapshot(), image.id)
    assert [change.path for change in changes] == ["/a"]
    with pytest.raises(errors.BuildFailed) as caught:
        project.build("FROM busybox:1\nRUN false\n")
    assert "\nuser:" in Store(**server.access).files(caught.value.snapshot).read("/etc/passwd")


def test_a_workdir_of_roots_is_of_use(project, server):
    start = "FROM busybox:1\nRUN mkdir -pm700 /root\nWORKDIR {}\nRUN touch old\n"
    project.build(start.format("/usr/src/app"))
    owners = "stat -c%u . .. old"
    assert project.sh(f"touch new; {owners}").split() == ["1000", "0", "0"]
    for options in [{"sudo": False}, {"user": "app"}, {"cwd": "/usr/src/app"}]:
        with server.create(project.name, **options) as box:
            assert sh(box, owners).split() == ["0", "0", "0"]
    for place, user in [("/etc/app", "user"), ("/usr", "user"), ("/root/app", "root")]:
        project.build(start.format(place))
        assert project.sh("id -un; stat -c%u .").split() == [user, "0"]


def test_a_steps_processes_end_with_it(project):
    project.build("FROM busybox:1\nRUN sleep 600 & echo $! >/pid\nRUN ! kill -0 $(cat /pid)\n")
    assert "No such process" in project.log


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("FETCH x", "FETCH"),
        ("ONBUILD RUN true", "ONBUILD"),
        ("RUN --mount=type=ssh true", "type=ssh"),
        ("RUN --mount=type=cache,target=/a,colour=red true", "colour"),
        ("RUN --mount=type=tmpfs,target=/a,size=1 true", "size"),
        ("RUN --network=host true", "--network=host"),
        ("RUN --security=insecure true", "--security"),
        ("RUN cat <<EOF", "no end"),
        ("COPY --owner=1 a b", "--owner"),
        ("COPY --from=1 a b", "not a stage before"),
        ("COPY a", "two arguments"),
        ("ENV A", "NAME=VALUE"),
        ("FROM --platform=linux/s390x busybox:1", "s390x"),
        ("FROM $NONE", "empty"),
    ],
)
def test_what_cannot_be_built_is_refused_before_anything_runs(project, line, cause):
    with pytest.raises((errors.Unsupported, errors.InvalidArgument), match=f"line 4: .*{cause}"):
        project.build(f"FROM busybox:1\nRUN echo \\\n  ran\n{line}\n")
    assert project.log == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ADD git@localhost:a/b.git /b", "git"),
        ("COPY missing /", "not in the context"),
        ("COPY Dockerfile Dockerfile /one", "must be a folder"),
        ("COPY --chown=nobody-here Dockerfile /", "nobody-here"),
        ("COPY --chmod=999 Dockerfile /", "not a mode"),
        ('ENV A="${B:?give B}"', "give B"),
        ('ENV A="open', "closing"),
        ("WORKDIR /etc/passwd/in", "[nN]ot a"),
        ("RUN --mount=type=secret,id=key,required true", "key.* is required"),
        ('RUN ["no-such-program"]', "no-such-program"),
    ],
)
def test_a_step_that_fails_is_named_by_its_line(project, line, cause):
    with pytest.raises((errors.BuildFailed, errors.Unsupported), match=f"line 2: .*: .*{cause}"):
        project.build(f"FROM busybox:1\n{line}\n")


def test_another_frontend_is_refused(project):
    with pytest.raises(errors.Unsupported, match=r"line 1: .*example/frontend"):
        project.build("# syntax=example/frontend\nFROM busybox:1\n")
