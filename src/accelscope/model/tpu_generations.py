"""What one chip of each TPU generation is. The figures are nominal: docs/tpu.md has the sources."""

from typing import NamedTuple


class Generation(NamedTuple):
    name: str
    type_prefixes: tuple[str, ...]  # of an accelerator type, such as v5litepod-16
    pci_id: tuple[int, int | None]  # the device and, where that is shared, the subsystem device
    counted_as: int  # what one chip adds to the number in an accelerator type
    devices: int  # that the runtime shows for one chip
    most_chips_in_one_vm: int
    bf16_flops: float  # a second
    hbm_bytes_per_second: float
    interconnect_gb_per_second: float | None  # all links, in both directions


GENERATIONS = (
    Generation("v2", ("v2",), (0x27, 0x4E), 2, 2, 4, 46e12, 716e9, None),
    Generation("v3", ("v3",), (0x27, 0x4F), 2, 2, 4, 123e12, 900e9, 800.0),
    Generation("v4", ("v4",), (0x5E, None), 2, 1, 4, 275e12, 1200e9, 540.0),
    Generation("v5e", ("v5e", "v5litepod", "v5lite"), (0x63, None), 1, 1, 8, 197e12, 819e9, 400.0),
    Generation("v5p", ("v5p",), (0x62, None), 2, 1, 4, 459e12, 2765e9, 1200.0),
    Generation("v6e", ("v6e",), (0x6F, None), 1, 1, 8, 918e12, 1638e9, 800.0),
    Generation("7x", ("7x", "v7x"), (0x76, None), 2, 2, 4, 2307e12, 7380e9, 1200.0),
)
