"""The `cuda` back end beside CuPy and PyTorch: `python -m benchmarks.binning_cuda`.

Each time includes bringing the counts to the host.
"""

import importlib.util

import cupy
import numpy as np

from accelscope import HistogramKernel
from benchmarks.timing import best_seconds, table

N_BINS = 49
EDGES = np.linspace(0, 1, N_BINS + 1)


def rows_for(size: int, dtype: type, peak_bytes_per_second: float) -> list[list[str]]:
    samples, edges = cupy.random.default_rng(1).random(size, dtype), cupy.asarray(EDGES)
    kernel = HistogramKernel(1, N_BINS, size, edges=EDGES[1:-1], backend="cuda")
    assert kernel.execute(samples).counts.sum() == size
    rivals = {
        "**cuda back end**": lambda: kernel.execute(samples),
        "`cupy.histogram`": lambda: cupy.histogram(samples, edges)[0].get(),
    }
    if importlib.util.find_spec("torch"):
        import torch

        tensor = torch.from_dlpack(samples)
        rivals["`torch.histc`"] = lambda: torch.histc(tensor, N_BINS, 0, 1).cpu()
    return [
        [
            f"{name}, {size:.0e} {samples.dtype}",
            f"{seconds * 1e3:.3g}",
            f"{samples.nbytes / seconds / peak_bytes_per_second:.0%}",
        ]
        for name, seconds in best_seconds(rivals).items()
    ]


def main() -> None:
    device = cupy.cuda.Device()
    transfers_per_second = 2e3 * device.attributes["MemoryClockRate"]  # kHz, on both clock edges
    peak = transfers_per_second * device.attributes["GlobalMemoryBusWidth"] / 8
    name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    print(f"{name}, peak {peak / 1e9:.0f} GB/s, CuPy {cupy.__version__}\n")
    cases = [(size, dtype) for dtype in (np.float64, np.float32) for size in (10**7, 2 * 10**8)]
    rows = [row for size, dtype in cases for row in rows_for(size, dtype, peak)]
    print(table(["On the GPU", "ms", "Share of memory bandwidth"], rows))


if __name__ == "__main__":
    main()
