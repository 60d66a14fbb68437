"""The kubelet's pod-resources service, on a Unix socket."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from accelscope.proto import message_class

Response = message_class("v1.ListPodResourcesResponse")


class FakeKubelet:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # pytest's own are too long for a socket
        self.socket = f"{self._folder.name}/kubelet.sock"
        self.pods = {}
        self.reply = None  # bytes or a status code, in place of the pods
        self.answering = threading.Event()
        self.answering.set()

    @property
    def env(self):
        return {
            "ACCELSCOPE_WORKLOADS_KUBELET_SOCKET": self.socket,
            "ACCELSCOPE_WORKLOADS_INTERVAL": "200ms",
        }

    def give(self, namespace, pod, *ids, container="main", resource="nvidia.com/gpu"):
        devices = [{"resource_name": resource, "device_ids": ids}]
        self.pods[namespace, pod] = {"name": container, "devices": devices}

    def claim(self, namespace, pod, *names, driver="gpu.nvidia.com"):
        resources = [{"driver_name": driver, "device_name": name} for name in names]
        claims = [{"claim_resources": resources}]
        self.pods[namespace, pod] = {"name": "main", "dynamic_resources": claims}

    def start(self):
        methods = {"List": grpc.unary_unary_rpc_method_handler(self._list)}
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        self._pool = ThreadPoolExecutor(8)
        self._server = grpc.server(self._pool, [service])
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()

    def stop(self):
        self.answering.set()
        self._server.stop(0).wait()
        self._pool.shutdown()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        self._folder.cleanup()

    def _list(self, request, context):
        self.answering.wait(60)
        if isinstance(self.reply, grpc.StatusCode):
            context.abort(self.reply, "refused")
        pods = [
            {"namespace": namespace, "name": name, "containers": [container]}
            for (namespace, name), container in self.pods.copy().items()
        ]
        return self.reply or Response(pod_resources=pods).SerializeToString()
