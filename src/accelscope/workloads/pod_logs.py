"""Pod and container names, from the names of the kubelet's log folders. No log is opened."""

import os
from functools import cached_property

from accelscope.model.workloads import Owner

_SHORTEST_ID = 6  # the kubelet cuts a link's name at 255 characters, and itself accepts no fewer


class PodLogs:
    """One look at `pods` and `containers` in /var/log. Each is listed only if it is needed."""

    def __init__(self, root: str) -> None:
        self._root = root

    def owner(self, pod_uid: str, container_id: str) -> Owner | None:
        if container_id:
            for name in self._links:  # POD_NAMESPACE_CONTAINER-ID.log
                names, _, known_id = name.removesuffix(".log").rpartition("-")
                if len(known_id) >= _SHORTEST_ID and container_id.startswith(known_id):
                    match names.split("_"):
                        case pod, namespace, container:
                            return Owner(namespace, pod, container)
        if pod_uid:
            for name in self._folders:  # NAMESPACE_POD_UID/CONTAINER
                match name.split("_"):
                    case namespace, pod, uid if uid == pod_uid:
                        containers = _names(f"{self._root}/pods/{name}")
                        return Owner(namespace, pod, containers[0] if len(containers) == 1 else "")
        return None

    @cached_property
    def _links(self) -> list[str]:
        return _names(f"{self._root}/containers")

    @cached_property
    def _folders(self) -> list[str]:
        return _names(f"{self._root}/pods")


def _names(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.isascii()]
    except OSError:
        return []
