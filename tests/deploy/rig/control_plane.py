"""A real etcd and Kubernetes API server on loopback."""

import json
import secrets
from contextlib import contextmanager

from tests.deploy.rig.programs import attempt, free_ports, output, server
from tests.support.waiting import wait_for


class Cluster:
    def __init__(self, folder, port):
        self.folder = folder
        self.token = secrets.token_hex()
        self._port = port
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(self.kubeconfig_through("127.0.0.1"))
        self._flags = f"--kubeconfig={self.kubeconfig}", f"--cache-dir={folder}/cache"

    def kubeconfig_through(self, host):
        cluster = {"server": f"https://{host}:{self._port}", "insecure-skip-tls-verify": True}
        return json.dumps(
            {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": self.token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
        )

    def try_kubectl(self, *args, **options):
        return attempt("kubectl", *self._flags, "--warnings-as-errors", *args, **options)

    def kubectl(self, *args, **options):
        return output("kubectl", *self._flags, "--warnings-as-errors", *args, **options)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "--output=json"))

    def create(self, api_version, kind, name, **fields):
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "-f-", input=json.dumps(manifest))

    def namespace(self, name, level):
        """One that Pod Security holds to a level: it refuses pods, and warns of their templates."""
        self.kubectl("create", "namespace", name)
        modes = (f"pod-security.kubernetes.io/{mode}={level}" for mode in ("enforce", "warn"))
        self.kubectl("label", "namespace", name, *modes)


@contextmanager
def control_plane(folder):
    port, client, peer = free_ports(3)
    cluster = Cluster(folder, port)
    (folder / "tokens").write_text(f"{cluster.token},admin,admin,system:masters\n")
    output("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    etcd_url = f"http://127.0.0.1:{client}"
    etcd = server(
        folder, "etcd", "--unsafe-no-fsync", f"--listen-peer-urls=http://127.0.0.1:{peer}",
        f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}",
    )  # fmt: skip
    api = server(
        folder, "kube-apiserver", f"--etcd-servers={etcd_url}", f"--secure-port={port}",
        "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=certificates",
        "--endpoint-reconciler-type=none", "--token-auth-file=tokens", "--authorization-mode=RBAC",
        "--service-account-key-file=accounts.key", "--service-account-issuer=test",
        "--service-account-signing-key-file=accounts.key", "--allow-privileged",
        "--service-cluster-ip-range=10.96.0.0/24", "--disable-admission-plugins=ServiceAccount",
        "--kubelet-preferred-address-types=Hostname",
    )  # fmt: skip
    with etcd as assert_etcd_runs, api as assert_api_runs:

        def ready():
            assert_etcd_runs()
            assert_api_runs()
            return cluster.try_kubectl("get", "--raw=/readyz").returncode == 0

        wait_for(ready, 120)
        yield cluster
