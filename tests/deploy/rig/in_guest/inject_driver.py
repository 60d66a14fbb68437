"""Gives a container the fake driver, by the variables that NVIDIA documents for its runtime."""

import json
import sys
import tempfile
from pathlib import Path

from fake_driver import GPUS, make, mounts, uuid

path = Path(sys.argv[1])
spec = json.loads(path.read_text())
variables = dict(each.split("=", 1) for each in spec["process"]["env"])
visible = variables["NVIDIA_VISIBLE_DEVICES"].split(",")
capabilities = (variables.get("NVIDIA_DRIVER_CAPABILITIES") or "utility,compute").split(",")

if {"utility", "all"} & set(capabilities) and visible not in ([""], ["void"]):
    folder = tempfile.mkdtemp(dir="/var/tmp")
    Path(folder).chmod(0o755)
    make(folder, [each for each in GPUS if {"all", str(each), uuid(each)} & set(visible)])
    for source, destination in mounts(folder).items():
        spec["mounts"].append({"source": source, "destination": destination, "options": ["bind"]})
    path.write_text(json.dumps(spec))
