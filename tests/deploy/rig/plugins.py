"""Stand-ins for NVIDIA's device plugin and DRA driver. They serve the guest from outside it."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory

from tests.deploy.rig.in_guest.fake_driver import GPUS, mounts, uuid

DRA_DRIVER = "gpu.nvidia.com"
_PLUGIN_GPUS, _DRA_GPUS = GPUS[:5], GPUS[5:]


def _messages(folder):
    compiled = folder / "plugins.binpb"
    protoc = sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{compiled}", "plugins.proto"
    subprocess.run(protoc, cwd=Path(__file__).parent, check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    return message_factory.GetMessages(files)


class Plugins:
    def __init__(self, folder, guest, cluster, node):
        self._folder, self._guest, self._cluster, self._node = folder, guest, cluster, node
        self._messages = _messages(folder)

    @contextmanager
    def device_plugin(self):
        methods = {
            "GetDevicePluginOptions": self._unary(lambda _: {}, "Empty", "Empty"),
            "Allocate": self._unary(self._allocate, "AllocateRequest", "AllocateResponse"),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
        }
        info = {"type": "DevicePlugin", "name": "nvidia.com/gpu", "versions": ["v1beta1"]}
        with self._serving(info, "v1beta1.DevicePlugin", methods):
            yield

    @contextmanager
    def dra_driver(self):
        api = "resource.k8s.io/v1"
        self._cluster.create(api, "DeviceClass", DRA_DRIVER, spec={})
        pool = {"name": self._node, "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": f"gpu-{index}"} for index in _DRA_GPUS]
        spec = {"driver": DRA_DRIVER, "nodeName": self._node, "pool": pool, "devices": devices}
        methods = {
            "NodePrepareResources": self._unary(self._prepare, "Claims", "PreparedClaims"),
            "NodeUnprepareResources": self._unary(self._unprepare, "Claims", "PreparedClaims"),
        }
        info = {"type": "DRAPlugin", "name": DRA_DRIVER, "versions": ["v1.DRAPlugin"]}
        with self._serving(info, "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", methods):
            self._cluster.create(api, "ResourceSlice", "gpus", spec=spec)
            yield

    def _list_and_watch(self, _request, context):
        devices = [{"id": uuid(index), "health": "Healthy"} for index in _PLUGIN_GPUS]
        ended = threading.Event()
        context.add_callback(ended.set)
        yield self._messages["Devices"](devices=devices).SerializeToString()
        ended.wait()

    def _allocate(self, request):
        visible = (",".join(container.ids) for container in request.containers)
        return {"containers": [{"environment": {"NVIDIA_VISIBLE_DEVICES": v}} for v in visible]}

    def _prepare(self, request):
        return {"claims": {claim.uid: self._prepare_one(claim) for claim in request.claims}}

    def _prepare_one(self, claim):
        status = self._cluster.get("resourceclaim", claim.name, "-n", claim.namespace)["status"]
        names = [result["device"] for result in status["allocation"]["devices"]["results"]]
        indexes = " ".join(name.removeprefix("gpu-") for name in names)
        folder = f"/var/tmp/{claim.uid}"
        self._guest.run(f"python3 /payload/fake_driver.py {folder} {indexes}")
        binds = [
            {"hostPath": source, "containerPath": destination, "options": ["bind"]}
            for source, destination in mounts(folder).items()
        ]
        devices = [{"name": claim.uid, "containerEdits": {"mounts": binds}}]
        cdi = {"cdiVersion": "0.6.0", "kind": "example.com/gpu", "devices": devices}
        self._guest.write(f"/etc/cdi/{claim.uid}.json", json.dumps(cdi))
        ids = [f"example.com/gpu={claim.uid}"]
        return {"devices": [{"pool": self._node, "name": name, "cdi_ids": ids} for name in names]}

    def _unprepare(self, request):
        return {"claims": {claim.uid: {} for claim in request.claims}}

    def _unary(self, answer, takes, gives):
        return grpc.unary_unary_rpc_method_handler(
            lambda request, _: self._messages[gives](**answer(request)).SerializeToString(),
            request_deserializer=self._messages[takes].FromString,
        )

    @contextmanager
    def _serving(self, info, service, methods):
        registration = {
            "GetInfo": self._unary(lambda _: info, "Empty", "PluginInfo"),
            "NotifyRegistrationStatus": self._unary(lambda _: {}, "Empty", "Empty"),
        }
        handlers = [
            grpc.method_handlers_generic_handler("pluginregistration.Registration", registration),
            grpc.method_handlers_generic_handler(service, methods),
        ]
        name = f"{info['type']}.sock"
        with ThreadPoolExecutor(4) as threads:
            server = grpc.server(threads, handlers)
            server.add_insecure_port(f"unix:{self._folder / name}")
            server.start()
            try:
                registry = "/var/lib/kubelet/plugins_registry"
                self._guest.share_socket(self._folder / name, f"{registry}/{name}")
                yield
            finally:
                server.stop(0).wait()
