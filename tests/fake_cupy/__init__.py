"""The part of CuPy that the `cuda` back end calls, over host memory.

It compiles the real CUDA source as C++ and runs it on the CPU. So it checks the indexing, the grid
and the arguments. It says nothing of races or streams: `pytest -m gpu` does.
"""

import ctypes
import subprocess
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support.needs import program

_MAX_SHARED_BYTES = 44 * 1024  # 48 KiB, less what the kernels declare


class Device(nullcontext):
    def __init__(self, number=0):
        super().__init__()
        self.id, self.attributes = number, {"MultiProcessorCount": 1}


cuda = SimpleNamespace(Device=Device)


class ndarray(np.ndarray):  # noqa: N801 - CuPy's name
    device = Device()

    def get(self):
        return np.array(self)

    def __dlpack_device__(self):
        return 2, 0


def asarray(array, blocking=False):
    return np.array(array, array.dtype.newbyteorder("=")).view(ndarray)


def from_dlpack(array):
    return array.__dlpack__(stream=1).view(ndarray)


def zeros(shape, dtype):
    return np.zeros(shape, dtype).view(ndarray)


def empty(shape, dtype):
    return np.full(shape, 12345, dtype).view(ndarray)


@cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernels.cu").write_text(source)
        harness = Path(__file__).with_name("device.cpp")
        flags = "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-I.", "-odevice.so"
        subprocess.run([program("g++"), *flags, harness], cwd=folder, check=True)
        library = ctypes.PyDLL(f"{folder}/device.so")  # holding the GIL, one launch runs at a time
    library.launch.restype = ctypes.c_char_p
    return library


class RawKernel:
    def __init__(self, source, name):
        self._library = _compiled(source)
        self._function = getattr(self._library, name)

    def __call__(self, grid, block, arguments, shared_mem):
        assert grid[0] > 0
        assert shared_mem <= _MAX_SHARED_BYTES
        assert all(each is None or type(each) in (ndarray, np.int64) for each in arguments)
        words = [each.ctypes.data if type(each) is ndarray else each or 0 for each in arguments]
        packed = (ctypes.c_int64 * 14)(*words)
        assert self._library.launch(self._function, packed, *grid, *block, shared_mem) is None
