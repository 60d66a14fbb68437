"""A module's instructions, with their links resolved."""

import json
from functools import cached_property
from typing import Any

# Newer XLA puts the computation's id in the upper half of some ids, and not of others.
_LOCAL = 0xFFFFFFFF


class Op:
    def __init__(self, message: Any, computation: "Computation") -> None:
        self.message = message
        self.opcode: str = message.opcode
        self.shape = message.shape
        self.computation = computation

    @cached_property
    def operands(self) -> list["Op"]:
        return [self.computation.ops[each & _LOCAL] for each in self.message.operand_ids]

    @property
    def called(self) -> list["Computation"]:
        computations = self.computation.module.computations
        return [computations[each] for each in self.message.called_computation_ids]

    @property
    def backend_config(self) -> Any:
        payload = self.message.backend_config_payload
        if payload.HasField("id"):
            return json.loads(self.computation.module.message.payloads[payload.id])
        return json.loads(payload.value or self.message.backend_config)


class Computation:
    def __init__(self, message: Any, module: "Module") -> None:
        self.message = message
        self.module = module

    @cached_property
    def ops(self) -> dict[int, Op]:
        return {each.id & _LOCAL: Op(each, self) for each in self.message.instructions}

    @property
    def root(self) -> Op:
        return self.ops[self.message.root_id & _LOCAL]

    @cached_property
    def users(self) -> dict[Op, list[Op]]:
        users: dict[Op, list[Op]] = {op: [] for op in self.ops.values()}
        for op in users:
            for operand in dict.fromkeys(op.operands):
                users[operand].append(op)
        return users


class Module:
    def __init__(self, message: Any) -> None:
        self.message = message
        self.computations = {each.id: Computation(each, self) for each in message.computations}
        self._places = {
            instruction.name: (computation, instruction.id & _LOCAL)
            for computation in self.computations.values()
            for instruction in computation.message.instructions
        }

    def find(self, name: str) -> Op | None:
        if name not in self._places:
            return None
        computation, number = self._places[name]
        return computation.ops[number]

    @cached_property
    def names_by_kernel(self) -> dict[str, str]:
        """A fusion's kernel has the fusion's name, spelled as an identifier."""
        return {name.replace(".", "_").replace("-", "_"): name for name in self._places}

    def is_in_entry(self, op: Op) -> bool:
        return bool(op.computation.message.id == self.message.entry_computation_id)
