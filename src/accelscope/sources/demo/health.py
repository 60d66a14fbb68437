"""The health signals of a simulated H100: sound, and busy on its links when it trains."""

from accelscope.model.device_metrics import COUNTS, THROTTLE_REASONS

_NVLINKS = 18
_ZEROS = (
    *("encoder_percent", "decoder_percent", "mig_enabled", "memory_unified"),
    *("ecc_volatile_uncorrected", "ecc_lifetime_uncorrected", "rows_uncorrected"),
    *("remap_pending", "remap_failed"),
)
_WORN_INDEX = 3  # has a weak memory row and a noisy link, as some card in any fleet does


class Health:
    def __init__(self, index: int, trains: bool) -> None:
        self._trains = trains
        self._is_worn = index == _WORN_INDEX
        not_on_hopper = ("energy_joules", "nvlink_receive_errors")
        self._totals = {name: 0.0 for name in COUNTS if name not in not_on_hopper}
        self.rates: dict[str, float] = {}
        """How fast the totals rose in the last advance."""

    def advance(self, seconds: float, busy: float, exchanging: float, capped: float) -> None:
        """The last three are shares of the time."""
        rates = {
            "sw_power_cap_seconds": capped,
            "pcie_receive_bytes": 3e6 + busy * (1.4e9 if self._trains else 2e8),
            "pcie_transmit_bytes": 1e6 + busy * 9e7,
            "nvlink_transmit_bytes": exchanging * 3.1e11,
            "nvlink_receive_bytes": exchanging * 3.1e11,
        }
        if self._is_worn:
            rates |= {"ecc_corrected_errors": 1 / 170, "pcie_replays": 1 / 400}
            rates |= {"nvlink_crc_errors": 1 / 90, "nvlink_replay_errors": 1 / 90}
        for name, rate in rates.items():
            self._totals[name] += rate * seconds
        self.rates = rates

    def counts(self) -> dict[str, float]:
        return {n: v if n.endswith("_seconds") else int(v) for n, v in self._totals.items()}

    def gauges(self, is_capped: bool) -> dict[str, float]:
        corrected = int(self._totals["ecc_corrected_errors"])
        return {
            **dict.fromkeys(_ZEROS, 0),
            **{f"{reason}_throttled": 0 for reason in THROTTLE_REASONS},
            "sw_power_cap_throttled": is_capped,
            "ecc_volatile_corrected": corrected,
            "ecc_lifetime_corrected": corrected + 212 * self._is_worn,
            "rows_corrected": self._is_worn,
            "recovery_none": 1,
            **dict.fromkeys(("pcie_generation", "pcie_max_generation"), 5),
            **dict.fromkeys(("pcie_lanes", "pcie_max_lanes"), 16),
            **dict.fromkeys(("nvlinks", "nvlinks_up"), _NVLINKS),
        }
