"""A small internet, in network namespaces that have no route to anywhere else.

One namespace is the "host", where Sandbank servers run. The other, at the far end of a veth pair,
runs `internet_servers.py`, `internet_site.js` and `internet_proxy.py`. The addresses only look
public: no packet can leave the two.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

HOST = "11.0.0.1"
PUBLIC = "11.0.0.2"
OTHER_PUBLIC = "11.0.0.3"
PRIVATE = "10.9.0.2"
ZONE = {
    **dict.fromkeys(["site.test", "pypi.test", "npm.test", "git.test", "a.cdn.test"], PUBLIC),
    "other.test": OTHER_PUBLIC,
    "private.test": PRIVATE,
}
# Only the proxy can resolve this name, and it is at `PUBLIC`.
BEYOND_PROXY = "beyond.test"
PROXY = f"http://me:p%40ss@{PRIVATE}:3128"
SETNS = ctypes.CDLL(None, use_errno=True).setns


class Namespaces:
    """A network and a mount namespace, which last until `close`."""

    def __init__(self):
        command = ["unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo && cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"\n"

    def enter(self):
        """For `preexec_fn`."""
        for kind in ["net", "mnt"]:
            if SETNS(os.open(f"/proc/{self.holder.pid}/ns/{kind}", os.O_RDONLY), 0):
                raise OSError(ctypes.get_errno(), "setns")

    @contextlib.contextmanager
    def visiting(self):
        """Meanwhile, this thread and the programs that it starts have only this network."""
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/proc/{self.holder.pid}/ns/net") as net,
        ):
            assert SETNS(net.fileno(), 0) == 0
            try:
                yield
            finally:
                assert SETNS(home.fileno(), 0) == 0

    def sh(self, script):
        subprocess.run(["sh", "-ec", script], preexec_fn=self.enter, check=True)

    def close(self):
        self.holder.communicate()


class Internet:
    """`www` is served over HTTP and HTTPS for every name, and `certificate` vouches for them.

    The site whose `requests` are logged is on port 8443, and on 8080 without TLS.
    """

    def __init__(self, folder, cleanup):
        self.folder, self.www, self.certificate = folder, folder / "www", folder / "cert.pem"
        self.site_certificate, self.site_key = folder / "site.pem", folder / "site.key"
        self.www.mkdir()
        (self.www / "hello").write_text("hello")
        self.point()
        self.make_certificates()
        self.host, self.far = Namespaces(), Namespaces()
        cleanup.callback(self.host.close)
        cleanup.callback(self.far.close)
        (folder / "resolv.conf").write_text(f"nameserver {PUBLIC}\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
        self.host.sh(f"""
            mount --bind {folder}/resolv.conf /etc/resolv.conf
            mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
            if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi
            ip link add near type veth peer name far netns {self.far.holder.pid}
            ip address add {HOST}/24 dev near
            ip link set near up
            ip route add {PRIVATE} dev near
        """)
        self.far.sh(f"""
            for a in {PUBLIC}/24 {OTHER_PUBLIC}/24 {PRIVATE}; do ip address add $a dev far; done
            ip link set far up
        """)
        # The host has the same services, so that a refusal is all that keeps a sandbox from them.
        here, python = Path(__file__).parent, [sys.executable, "-I"]
        started = []
        for place, command in [
            (self.far, [*python, here / "internet_servers.py", folder, PUBLIC]),
            (self.host, [*python, here / "internet_servers.py", folder, HOST]),
            (self.far, [*python, here / "internet_proxy.py", folder, BEYOND_PROXY, PUBLIC]),
            (self.far, ["node", here / "internet_site.js", folder]),
        ]:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            started.append(subprocess.Popen(command, preexec_fn=place.enter, **pipes))
            cleanup.callback(started[-1].communicate)
        assert all(servers.stdout.readline() == b"ready\n" for servers in started)

    def serve(self, script, folder, cleanup):
        """Runs a script of this folder as a far site, with the sites' certificate."""
        program = Path(__file__).with_name(script)
        site = subprocess.Popen(
            [sys.executable, "-I", program, folder, self.site_certificate, self.site_key],
            preexec_fn=self.far.enter,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        cleanup.callback(site.communicate)
        assert site.stdout.readline() == b"ready\n"

    def make_certificates(self):
        names = ",".join(f"DNS:{name}" for name in [*ZONE, BEYOND_PROXY])
        new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        authority = "-subj /CN=internet -keyout key.pem -out cert.pem -addext keyUsage=keyCertSign"
        site = "-subj /CN=site -keyout site.key -out site.pem -CA cert.pem -CAkey key.pem"
        site += f" -addext subjectAltName={names} -addext basicConstraints=CA:FALSE"
        for options in [authority, site]:
            command = f"{new} {options}".split()
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def start_sandbank(self, start_server, env=None, **options):
        """Starts a server on the host. Tests reach it by its Unix socket."""
        no_proxy = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        server = start_server(preexec_fn=self.host.enter, env=no_proxy | (env or {}), **options)
        server.url = f"unix://{server.data_dir}/sandbank.sock"
        return server

    def point(self, changes=None):
        """Makes the zone `ZONE` with these changes, and forgets what was asked."""
        (self.folder / "zone.json").write_text(json.dumps(ZONE | (changes or {})))
        for log in ["asked", "requests", "proxied"]:
            (self.folder / log).write_text("")

    def asked(self):
        """The names that have reached the name server."""
        return set((self.folder / "asked").read_text().split())

    def requests(self):
        """What has reached the site: each one's host, url, headers, version, body and address."""
        return [json.loads(line) for line in (self.folder / "requests").read_text().splitlines()]

    def proxied(self):
        """The method and target of each request that has reached the proxy."""
        return (self.folder / "proxied").read_text().splitlines()
