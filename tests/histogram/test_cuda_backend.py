"""What is particular to arrays on a GPU. test_exactness.py covers the counting."""

import sys

import numpy as np
import pytest

from accelscope import HistogramKernel

on_cpu = pytest.mark.parametrize("make_kernel", ["cuda-on-cpu"], indirect=True)
on_gpu = pytest.mark.parametrize(
    "make_kernel", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
on_both = pytest.mark.parametrize(
    "make_kernel", ["cuda-on-cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


class Tensor:
    """As PyTorch's: not readable from the host, and not exported while it needs a gradient."""

    def __init__(self, values, requires_grad):
        self._values, self.requires_grad = values, requires_grad

    def detach(self):
        return Tensor(self._values, False)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert not self.requires_grad
        return self._values


@on_cpu
def test_auto_bins_a_device_array_where_it_is(make_kernel):
    kernel = HistogramKernel(1, 2, 0, edges=[1])
    assert kernel.execute(np.arange(3.0)).counts.tolist() == [[2, 1]]
    assert "_gpu_backend" not in vars(kernel)
    assert kernel.execute(Tensor(np.arange(5.0), True)).counts.tolist() == [[2, 3]]


@on_both
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_views_on_the_device_are_read_by_their_strides(make_kernel, monkeypatch, dtype):
    kernel = make_kernel(3, 4, 0, edges=[10, 20, 50])
    monkeypatch.setattr("accelscope.histogram.cuda_backend._CONVERTED_SAMPLES", 1000)
    host = np.random.default_rng(0).integers(0, 99, (5000, 3)).astype(dtype)
    device, lengths = sys.modules["cupy"].asarray(host), [2500, 1234, 0]
    expected = HistogramKernel(3, 4, 0, edges=[10, 20, 50]).execute(host.T[::-1, ::-2], lengths)
    result = kernel.execute(device.T[::-1, ::-2], lengths)
    assert result.counts.tolist() == expected.counts.tolist()
    assert result.sums.tolist() == expected.sums.tolist()


@on_both
def test_the_estimates_are_of_the_device(make_kernel):
    kernel = make_kernel(2, 49, 5000, edges=np.arange(48))
    assert kernel.estimated_time_ms() > 0
    assert kernel.memory_requirements_mb() > 2 * 2 * 49 * 8 / 2**20


@on_cpu
def test_no_block_is_given_more_samples_than_32_bits_count(make_kernel):
    from accelscope.histogram.cuda_backend import _blocks_per_row

    assert 10**11 / _blocks_per_row(10_000, 10**11, 0) < 2**32


@on_gpu
def test_one_call_counts_past_32_bits(make_kernel):
    cupy, size = sys.modules["cupy"], 2**32 + 5
    samples = cupy.broadcast_to(cupy.full(1, 2.0), (size,))
    assert make_kernel(1, 2, size, edges=[1]).execute(samples).counts.tolist() == [[0, size]]


@on_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_work_queued_on_a_torch_stream_ends_before_the_binning(make_kernel, dtype):
    torch = pytest.importorskip("torch")
    kernel = HistogramKernel(1, 2, 0, edges=[1])
    samples = torch.zeros(10**6, device="cuda", dtype=getattr(torch, dtype))
    kernel.execute(samples)  # compiles
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        samples.fill_(2)
        assert kernel.execute(samples.requires_grad_()).counts.tolist() == [[0, 10**6]]


@on_gpu
def test_work_queued_on_the_maker_s_stream_ends_before_the_binning(make_kernel):
    cupy, kernel = sys.modules["cupy"], HistogramKernel(1, 2, 0, edges=[1])
    slow_fill = cupy.RawKernel(
        'extern "C" __global__ void fill(double *x) {'
        "for (long long start = clock64(); clock64() - start < 1000000000;); x[threadIdx.x] = 2; }",
        "fill",
    )
    samples, stream = cupy.zeros(32), cupy.cuda.Stream(non_blocking=True)

    class Foreign:
        __dlpack_device__ = samples.__dlpack_device__

        def __dlpack__(self, **options):
            with stream:
                return samples.__dlpack__(**options)

    kernel.execute(Foreign())  # compiles
    slow_fill((1,), (32,), (samples,), stream=stream)
    assert kernel.execute(Foreign()).counts.tolist() == [[0, 32]]


@on_gpu
def test_a_jax_array(make_kernel, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    samples = pytest.importorskip("jax.numpy").arange(1000.0)
    assert HistogramKernel(1, 2, 0, edges=[99]).execute(samples).counts.tolist() == [[100, 900]]
