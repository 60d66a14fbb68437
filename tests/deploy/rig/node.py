"""Makes the guest a Kubernetes node with 8 fake GPUs, under a control plane outside it."""

import json
from contextlib import contextmanager

from tests.deploy.rig.control_plane import control_plane
from tests.deploy.rig.guest import HOST, PATIENCE_SECONDS
from tests.deploy.rig.plugins import Plugins
from tests.deploy.rig.programs import server
from tests.support.waiting import wait_for

NODE = "localhost"  # where the API server finds the kubelet, through QEMU's forwarded port

_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
enable_cdi = true
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.options.BinaryName = "/payload/nvidia-runtime"
"""
_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "runtimeRequestTimeout": "5m",
}


@contextmanager
def cluster_with_node(folder, guest):
    with control_plane(folder) as cluster:
        guest.write("/etc/containerd/config.toml", _CONTAINERD)
        guest.write("/etc/cni/net.d/pods.conflist", json.dumps(_NETWORK))
        guest.write("/etc/kubelet/config", json.dumps(_KUBELET))
        guest.write("/etc/kubelet/kubeconfig", cluster.kubeconfig_through(HOST))
        guest.run(f"""
            mkdir -p /etc/cdi /var/lib/kubelet/plugins_registry
            systemctl start containerd
            ctr --namespace k8s.io images import /payload/kubernetes.tar
            systemd-run --unit=kubelet /payload/kubelet --config=/etc/kubelet/config \
                --kubeconfig=/etc/kubelet/kubeconfig --hostname-override={NODE} \
                --node-labels=nvidia.com/gpu.present=true --node-ip=10.0.2.15
        """)
        cluster.create("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="nvidia")
        flags = f"--kubeconfig={cluster.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        plugins = Plugins(folder, guest, cluster, NODE)

        def has_gpus():
            nodes = cluster.get("nodes")["items"]
            return nodes and "nvidia.com/gpu" in nodes[0]["status"]["allocatable"]

        with (
            server(folder, "kube-scheduler", *flags),
            server(folder, "kube-controller-manager", *flags, "--flex-volume-plugin-dir=volumes"),
            plugins.device_plugin(),
        ):
            wait_for(has_gpus, PATIENCE_SECONDS)
            # The kubelet clears the node's slices when it starts, so ours come after that.
            with plugins.dra_driver():
                yield cluster
