"""What each fake card answers, in NVML's units. None is answered with NOT_SUPPORTED.

The figures follow nvidia-smi's output on real cards. The GPM values and the sensors' periods are
assumed: no capture has them.
"""

MIB = 2**20

H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "compute_capability": 90,
    "memory_total": 81559 * MIB,
    "memory_reserved": 479 * MIB,
    "memory_used": 19818 * MIB,
    "utilization": 100,
    "memory_busy": 11,
    "temperature": 59,
    "memory_temperature": 54,
    "fan": None,
    "power_limit_mw": 700_000,
    "graphics_mhz": 1980,
    "sm_mhz": 1980,
    "memory_mhz": 2619,
    "video_mhz": 1545,
    "gpm_tensor": 62.5,
    "gpm_bandwidth": 37.5,
    "buffer_period_us": 20_000,
    "buffer_depth": 120,
    "buffer_ends_us": None,  # a monotonic time, after which the buffer gets no new sample
    "instant_period_us": 100_000,
    "average_window_us": 1_000_000,  # of nvmlDeviceGetPowerUsage; 0 is an instant reading
}

L40S = H100 | {
    "name": "NVIDIA L40S",
    "compute_capability": 89,
    "memory_total": 46068 * MIB,
    "memory_reserved": 609 * MIB,
    "memory_used": 1235 * MIB,
    "utilization": 9,
    "memory_busy": 2,
    "temperature": 54,
    "memory_temperature": None,
    "power_limit_mw": 350_000,
    "graphics_mhz": 2520,
    "sm_mhz": 2520,
    "memory_mhz": 9001,
    "video_mhz": 1965,
    "gpm_tensor": None,
    "gpm_bandwidth": None,
}

GEFORCE = L40S | {
    "name": "NVIDIA GeForce RTX 4080 SUPER",
    "memory_total": 16376 * MIB,
    "memory_reserved": 434 * MIB,
    "memory_used": 1474 * MIB,
    "utilization": 7,
    "memory_busy": 2,
    "temperature": 46,
    "fan": 0,
    "power_limit_mw": 320_000,
    "graphics_mhz": 2805,
    "sm_mhz": 2805,
    "memory_mhz": 11251,
    "video_mhz": 2145,
    "instant_period_us": 500_000,
}
