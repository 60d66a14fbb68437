"""Which devices the user asked for."""

from dataclasses import dataclass

UNUSED_ENTRY_LOG = "accelscope.devices"
"""The logger that warns of an entry which means no device."""


def _bare(entry: int | str) -> int | str:
    return entry.lower().removeprefix("gpu-") if isinstance(entry, str) else entry


def names(entry: int | str, index: int, uuid: str) -> bool:
    """Whether an entry of `devices` means this device."""
    return _bare(entry) in (index, _bare(uuid))


@dataclass(frozen=True, slots=True)
class DeviceSelection:
    include: tuple[int | str, ...] = ()
    exclude: tuple[int | str, ...] = ()

    def allows(self, index: int, uuid: str) -> bool:
        included = not self.include or any(names(each, index, uuid) for each in self.include)
        return included and not any(names(each, index, uuid) for each in self.exclude)

    def rules_out(self, index: int) -> bool:
        """Whether the index alone excludes a device, which then need not be opened."""
        by_index_only = all(isinstance(each, int) for each in self.include)
        not_included = bool(self.include) and by_index_only and index not in self.include
        return not_included or index in self.exclude
