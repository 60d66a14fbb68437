"""The agent's side of NVML: a supervised child, except during a pause."""

from contextlib import closing

from accelscope.config.schema import Config
from accelscope.model import agent_metrics, reasons
from accelscope.model.readings import Identity, Sink, WantedExtras
from accelscope.model.selection import DeviceSelection
from accelscope.sources.base import first_of, next_tick
from accelscope.sources.custody import Custody
from accelscope.sources.nvml.messages import Orders
from accelscope.sources.nvml.quarantine import Quarantine
from accelscope.sources.nvml.roster import NAME, Roster
from accelscope.sources.nvml.supervisor import Supervisor


class NvmlSource:
    name = NAME

    def __init__(
        self,
        config: Config,
        selection: DeviceSelection,
        custody: Custody,
        extras: WantedExtras,
        previous: "NvmlSource | None",
    ) -> None:
        """What `previous` has learned of the GPUs outlasts the reload that replaces it."""
        self._identities: dict[str, Identity] = previous._identities if previous else {}
        self._quarantine: Quarantine = previous._quarantine if previous else Quarantine()
        self._config = config
        self._custody = custody
        self._orders = Orders(
            config.interval,
            config.nvml.slow_interval,
            selection,
            config.path.procfs,
            config.path.sysfs,
            config.nvml.let_sleep,
            config.path.logs if config.workloads.enabled else None,
            extras=extras,
        )

    async def run(self, sink: Sink) -> None:
        sink.increase(agent_metrics.DRIVER_RESTARTS, (), 0)
        with closing(Roster(sink, self._config.path.kmsg, self._custody)) as roster:
            for identity in self._identities.values():
                if self._orders.selection.allows(identity.index, identity.uuid):
                    roster.add(identity)
            self._identities = roster.identities
            supervised = self._custody.except_in_pauses(
                lambda: self._supervise(roster),
                lambda: roster.all_down("paused", reasons.PAUSED.text),
            )
            await first_of(supervised, self._keep_up(roster))

    async def _supervise(self, roster: Roster) -> None:
        self._quarantine.forget_before(self._custody.resumes)
        if roster.identities:
            roster.all_down("unavailable", reasons.STARTING.text)
        settings = self._config.nvml
        await Supervisor(self._orders, settings, roster, self._custody, self._quarantine).run()

    async def _keep_up(self, roster: Roster) -> None:
        while True:
            await next_tick()
            roster.refresh()
