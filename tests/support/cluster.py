"""Nodes on loopback, each with a link of its own to the API server and to the store."""

import contextlib
import secrets
import socket
import threading

from sandbank import Sandbox

LEASE = 6


class Link:
    """Passes connections on to a port. While it is down, bytes wait and nothing is closed."""

    def __init__(self, port):
        self.up, self.sockets = threading.Event(), [socket.create_server(("127.0.0.1", 0))]
        self.up.set()
        self.port = self.sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = [self.sockets[0].accept()[0], socket.create_connection(("127.0.0.1", port))]
                self.sockets += ends
                for pair in [ends, ends[::-1]]:
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        try:
            while data := source.recv(1 << 18):
                self.up.wait()
                target.sendall(data)
            end = socket.SHUT_WR
        except OSError:
            # A reset must reach the other end too, or it waits for ever.
            end = socket.SHUT_RDWR
        self.up.wait()
        with contextlib.suppress(OSError):
            target.shutdown(end)

    def close(self):
        self.up.set()
        for one in self.sockets:
            with contextlib.suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)


class Cluster:
    """`nodes` maps a name to its Server, which also has `name`, `api` and `store` (its links)."""

    def __init__(self, kubernetes, minio, start_server):
        self.kubernetes, self.minio, self.start_server = kubernetes, minio, start_server
        self.namespace, self.key = f"test-{secrets.token_hex(4)}", f"e2b_{secrets.token_hex(20)}"
        self.token, self.nodes, self.links = kubernetes.install(self.namespace), {}, []

    def start(self, name, config="", interval="1h", **options):
        links = Link(self.kubernetes.port), Link(self.minio.port)
        self.links += links
        config = f"""spare_sandboxes = 0
            {config}
            {self.minio.config(self.namespace, url=f"http://127.0.0.1:{links[1].port}")}
            [cluster]
            name = "sandbank"
            node = "{name}"
            listen = "127.0.0.1:0"
            lease = {LEASE}
            snapshot_interval = "{interval}"
        """
        env = {"KUBECONFIG": self.kubernetes.kubeconfig(self.namespace, self.token, links[0].port)}
        env |= dict.fromkeys(["HTTPS_PROXY", "https_proxy"], "")
        if name in self.nodes:
            options.setdefault("data_dir", self.nodes[name].data_dir)
        node = self.nodes[name] = self.start_server(config=config, key=self.key, env=env, **options)
        node.name, (node.api, node.store) = name, links
        return node

    def close(self):
        for node in self.nodes.values():
            node.kill()
        for link in self.links:
            link.close()


def through(node, box):
    return Sandbox.connect(box.id, **node.access)


def listed(node):
    return {info.id: info.node for info in Sandbox.list(**node.access)}
