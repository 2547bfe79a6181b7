"""A real kube-apiserver and etcd on loopback, with the chart installed. The tests use it too.

There is no kubelet, so the nodes are processes that get the chart's service account.
"""

from __future__ import annotations

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bench import REPOSITORY
from bench.processes import free_port, stopping, wait_until

CHART = REPOSITORY / "deploy" / "helm" / "sandbank"
VALUES = "image=sandbank:test,store=s3://bucket,existingSecret=keys"


def make_certificate(name: str, certificate: Path, key: Path, *options: str) -> None:
    command = ["openssl", "req", "-x509", "-subj", f"/CN={name}", "-days", "2", "-nodes"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *options]
    command += ["-keyout", str(key), "-out", str(certificate)]
    subprocess.run(command, check=True, capture_output=True)


class Kubernetes:
    def __init__(self, programs: Path, folder: Path) -> None:
        self.programs, self.folder = programs, folder
        self.port, self.admin = free_port(), secrets.token_hex(16)
        self.certificate, self.key = folder / "server.crt", folder / "server.key"
        self.authority, authority_key = folder / "ca.crt", folder / "ca.key"
        make_certificate("authority", self.authority, authority_key)
        make_certificate(
            *("api", self.certificate, self.key),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
            *("-CA", str(self.authority), "-CAkey", str(authority_key)),
        )
        (folder / "tokens.csv").write_text(f"{self.admin},admin,admin,system:masters\n")

    def start(self, cleanup: ExitStack) -> None:
        etcd, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        storage = [f"--data-dir={self.folder}/etcd", f"--initial-cluster=default={peers}"]
        storage += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        storage += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
        api = [f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={self.port}"]
        api += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
        api += [f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={self.key}"]
        api += [f"--token-auth-file={self.folder}/tokens.csv", "--authorization-mode=RBAC"]
        api += [f"--service-account-key-file={self.certificate}"]
        api += [f"--service-account-signing-key-file={self.key}"]
        api += ["--service-account-issuer=https://127.0.0.1", "--allow-privileged"]
        api += ["--service-cluster-ip-range=10.96.0.0/16"]
        for name, options in [("etcd", storage), ("kube-apiserver", api)]:
            with (self.folder / f"{name}.log").open("wb") as log:
                self.process = subprocess.Popen(
                    [self.programs / name, *options], env={}, stderr=log
                )
            cleanup.enter_context(stopping(self.process, how=9))
        wait_until(self._is_ready, self.process, "kube-apiserver")

    def _is_ready(self) -> bool:
        try:
            return self.call("GET", "/api/v1/namespaces/default")[0] == 200
        except OSError:
            return False

    def call(self, method: str, path: str, body: object = None, token: str = "") -> tuple[int, Any]:
        trust = ssl.create_default_context(cafile=self.authority)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        headers = {
            "Authorization": f"Bearer {token or self.admin}",
            "Content-Type": "application/json",
        }
        data = None if body is None else json.dumps(body).encode()
        url = f"https://127.0.0.1:{self.port}{path}"
        try:
            request = urllib.request.Request(url, data, headers, method=method)
            with urllib.request.build_opener(*handlers).open(request, timeout=30) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def kubeconfig(self, namespace: str, token: str, port: int = 0) -> Path:
        """`port` is that of a proxy before the API server."""
        cluster = {
            "server": f"https://127.0.0.1:{port or self.port}",
            "certificate-authority": str(self.authority),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [
                {"name": "it", "context": {"cluster": "it", "user": "it", "namespace": namespace}}
            ],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def helm(self, verb: str, namespace: str, *options: str) -> None:
        helm = str(self.programs / "helm")
        command = [helm, verb, "sandbank", str(CHART), "--set", VALUES, *options]
        env = {"HOME": str(self.folder), "KUBECONFIG": str(self.kubeconfig(namespace, self.admin))}
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)

    def install(self, namespace: str) -> str:
        """Installs the chart as `sandbank`, and gives a token of its service account."""
        self.helm("install", namespace, "--create-namespace")
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/sandbank/token"
        return str(self.call("POST", path, {"spec": {}})[1]["status"]["token"])


@contextmanager
def kubernetes(programs: Path, folder: Path) -> Iterator[Kubernetes]:
    with ExitStack() as cleanup:
        api = Kubernetes(programs, folder)
        api.start(cleanup)
        yield api
