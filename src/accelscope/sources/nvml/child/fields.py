"""The health signals that are fields, which one call reads together. Ids are from nvml.h."""

from typing import Any

from accelscope.model.device_metrics import RECOVERY_ACTIONS
from accelscope.sources.nvml.child.driver import Attempt, Driver, DriverError
from accelscope.sources.nvml.child.signals import Values

_RECOVERY = "recovery_none"
_FIELDS = {
    3: ("ecc_volatile_corrected", "ecc_corrected_errors"),
    4: ("ecc_volatile_uncorrected", "ecc_uncorrected_errors"),
    5: ("ecc_lifetime_corrected",),
    6: ("ecc_lifetime_uncorrected",),
    29: ("pages_corrected",),
    30: ("pages_uncorrected",),
    31: ("retirement_pending",),
    94: ("pcie_replays",),
    142: ("rows_corrected",),
    143: ("rows_uncorrected",),
    144: ("remap_pending",),
    145: ("remap_failed",),
    173: ("pcie_correctable_errors",),
    179: ("pcie_non_fatal_errors",),
    180: ("pcie_fatal_errors",),
    230: (_RECOVERY,),
}


class FieldBatch:
    def __init__(self, driver: Driver, handle: Any, requests: list[Any]) -> None:
        self._count = len(requests)
        self._attempt = Attempt(lambda: driver.fields(handle, requests))

    def __call__(self) -> list[float | DriverError]:
        """An answer for each request, also when the whole call fails."""
        answers = self._attempt()
        if answers is None:
            assert self._attempt.error is not None
            return [self._attempt.error] * self._count
        return answers


class HealthFields:
    def __init__(self, driver: Driver, handle: Any) -> None:
        self._batch = FieldBatch(driver, handle, list(_FIELDS))

    def read(self, values: Values, missing: dict[str, str]) -> None:
        for names, answer in zip(_FIELDS.values(), self._batch(), strict=True):
            if isinstance(answer, DriverError):
                missing.update(dict.fromkeys(names, str(answer)))
            else:
                values.update(dict.fromkeys(names, answer))
        if 0 <= values.get(_RECOVERY, -1) < 2**16:  # a sentinel stays, for the store to reject
            number = min(int(values.pop(_RECOVERY)), RECOVERY_ACTIONS.index("other"))
            values[f"recovery_{RECOVERY_ACTIONS[number]}"] = 1
