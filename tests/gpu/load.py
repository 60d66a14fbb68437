"""Keeps the first CUDA device busy, with nothing installed beyond the driver.

Run as a program, it prints the card's UUID once the load runs, and ends when its input closes.
It answers each line with the mean seconds of a burst since the line before.
"""

import ctypes
import select
import sys
import time
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_BYTES = 512 * 2**20  # far more than any L2 cache, so that the traffic reaches the memory
_THREADS_PER_BLOCK = 256
_CAPABILITY_MAJOR = 75

_FMA = "fma.rn.f32 %f0, %f0, 0f3F7FFF00, 0f3F800000;\n"
_MMA = (
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
    " {%f0, %f1, %f2, %f3}, {%r3, %r3}, {%r3}, {%f0, %f1, %f2, %f3};\n"
)


def ptx(tensor):
    """Each thread loads a float, works on it, and stores it."""
    return f"""
.version {"7.0" if tensor else "6.0"}
.target {"sm_80" if tensor else "sm_50"}
.address_size 64
.visible .entry churn(.param .u64 data) {{
    .reg .b32 %r<4>;
    .reg .b64 %rd<2>;
    .reg .f32 %f<4>;
    ld.param.u64 %rd0, [data];
    cvta.to.global.u64 %rd0, %rd0;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r0, %r0, %r1, %r2;
    mul.wide.u32 %rd1, %r0, 4;
    add.u64 %rd0, %rd0, %rd1;
    ld.global.f32 %f0, [%rd0];
    mov.f32 %f1, %f0;
    mov.f32 %f2, %f0;
    mov.f32 %f3, %f0;
    mov.b32 %r3, 0x2E662E66;
    {_FMA * 64}
    {_MMA * 8 if tensor else ""}
    st.global.f32 [%rd0], %f0;
    ret;
}}
"""


def repeat(burst):
    while True:
        count, began = 0, time.perf_counter()
        while not (count and select.select([sys.stdin], [], [], 0)[0]):
            burst()
            count += 1
        if not sys.stdin.readline():
            return
        print((time.perf_counter() - began) / count, flush=True)


def main():
    library = ctypes.CDLL("libcuda.so.1")

    def cuda(name, *args):
        if code := getattr(library, name)(*args):
            sys.exit(f"{name} failed with CUDA error {code}")

    device, major, raw_uuid = c_int(), c_int(), ctypes.create_string_buffer(16)
    context, module, kernel, data = c_void_p(), c_void_p(), c_void_p(), c_uint64()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDeviceGetUuid", raw_uuid, device)
    cuda("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuModuleLoadData", byref(module), ptx(tensor=major.value >= 8).encode())
    cuda("cuModuleGetFunction", byref(kernel), module, b"churn")
    cuda("cuMemAlloc_v2", byref(data), c_size_t(_BYTES))
    parameters = (c_void_p * 1)(ctypes.addressof(data))
    grid, block = (_BYTES // 4 // _THREADS_PER_BLOCK, 1, 1), (_THREADS_PER_BLOCK, 1, 1)

    def burst():
        for _ in range(50):
            cuda("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
        cuda("cuCtxSynchronize")

    burst()
    print(f"GPU-{uuid.UUID(bytes=raw_uuid.raw)}", flush=True)
    repeat(burst)


if __name__ == "__main__":
    main()
