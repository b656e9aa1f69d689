"""What training changes in the model and the update rule, under names that hold in any process."""

import operator
from collections.abc import Mapping

from schuss import core
from schuss.core import Tensor
from schuss.ir.arrays import assign, on_cuda
from schuss.ir.primitives import Shape
from schuss.ir.storage import Storage
from schuss.train.checkpoint.callback_changes import CallbackChanges
from schuss.train.checkpoint.file import CheckpointMismatchError, State
from schuss.train.problem import TrainingProblem
from schuss.train.update_rule import UpdateRule


class TrainState:
    def __init__(self, problem: TrainingProblem, rule: UpdateRule) -> None:
        self._model, self._rule = problem.model, rule
        graph = problem.graph()
        self._side_effects = [storage for storage, node in graph.states.items() if node in graph.updates]
        self._flags_at_start = self._flags()
        self.changes = CallbackChanges(problem, rule)

    def state(self) -> State:
        optimizer, schedule = self._rule.optimizer, self._rule.schedule
        moments = optimizer.state_dict()
        groups = [{"params": group["params"]} for group in moments["param_groups"]]
        return {
            "tensors": {name: storage.array for name, storage in self._storages().items()},
            "optimizer": {**moments, "param_groups": groups},
            "settings": [
                {name: number.item() for name, number in group.numbers.items()}
                for group in optimizer.param_groups
            ],
            "awaiting": [number for number, group in enumerate(optimizer.param_groups) if group.awaits_rate],
            "changes": self.changes.state(),
            "schedule": None if schedule is None else schedule.state_dict(),
            # Only what callbacks have changed, so that a script may still freeze layers between two calls.
            "trainable": dict(sorted(self._flags().items() - self._flags_at_start.items())),
        }

    def restore(self, state: State) -> None:
        if "changes" in state:  # since version 2
            self.changes.restore(state["changes"])
        optimizer, schedule, storages = self._rule.optimizer, self._rule.schedule, self._storages()
        saved = {(name, array.shape, str(array.dtype)) for name, array in state["tensors"].items()}
        own = {(name, each.array.shape, str(each.array.dtype)) for name, each in storages.items()}
        if odd := saved ^ own:
            raise CheckpointMismatchError(
                f"The checkpoint is from another run: only one of the two has the tensor {min(odd)}. "
                "Choose another path, or delete it to start again."
            )
        optimizer.load_state_dict(state["optimizer"])
        for name, storage in storages.items():
            assign(storage.array, state["tensors"][name])
        for place, (group, numbers) in enumerate(zip(optimizer.param_groups, state["settings"], strict=True)):
            group.awaits_rate = place in state.get("awaiting", ())
            for name, number in numbers.items():
                group.set_number(name, number)
        if schedule is not None:
            schedule.load_state_dict(state["schedule"])
        flags = self._flags() | self._flags_at_start | state["trainable"]
        for name, module in self._model.named_modules():
            module._frozen = not flags[name]
        for name, weight in self._weights().items():
            weight.requires_grad_(flags[name])
        self._lay_out(state.get("strides", {}))

    def _lay_out(self, strides: Mapping[str, Shape]) -> None:
        for storage, name in self.names().items():
            if name in strides and not on_cuda(storage.array) and storage.movable:
                storage.move(strides[name], max(map(operator.mul, strides[name], storage.array.shape)))

    def strides(self) -> dict[Storage, Shape]:
        """Of the tensors that compiled steps have laid out. The order of later steps' sums follows them."""
        moved = [storage for storage in self.names() if storage.padded]
        return {each: tuple(step // each.array.itemsize for step in each.array.strides) for each in moved}

    def names(self) -> Mapping[Storage, str]:
        """For all that a snapshot may hold, but for a step's scratch values."""
        optimizer = self._rule.optimizer
        tensors = {
            **_numbered("optimizer", [optimizer.state[weight] for weight in optimizer.parameters()]),
            **_numbered("settings", [group.numbers for group in optimizer.param_groups]),
        }
        storages = self._storages() | {name: tensor.storage for name, tensor in tensors.items()}
        return {storage: name for name, storage in storages.items()}

    def _storages(self) -> dict[str, Storage]:
        """Each one once, under its first name. The optimiser answers for its own moments."""
        model, optimizer, average = self._model, self._rule.optimizer, self._rule.average
        tensors = {
            f"model.{name}": each for name, each in (*model.named_parameters(), *model.named_buffers())
        }
        tensors |= {f"parameter.{number}": weight for number, weight in enumerate(optimizer.parameters())}
        tensors |= {f"steps.{number}": group.steps for number, group in enumerate(optimizer.param_groups)}
        tensors["random"] = core.random.current().state
        if average is not None:
            tensors |= {f"average.{number}": each for number, each in enumerate(average.averages)}
            tensors["average.mass"] = average.mass
        names: dict[Storage, str] = {}
        for name, tensor in tensors.items():
            names.setdefault(tensor.storage, name)
        others = [storage for storage in self._side_effects if storage not in names]
        names |= {storage: f"other.{number}" for number, storage in enumerate(others)}
        return {name: storage for storage, name in names.items()}

    def _flags(self) -> dict[str, bool]:
        modules = {name: not module._frozen for name, module in self._model.named_modules()}
        return modules | {name: weight.requires_grad for name, weight in self._weights().items()}

    def _weights(self) -> dict[str, Tensor]:
        """The model's, and any others that the optimiser trains."""
        own = set(self._model.parameters())
        others = enumerate(self._rule.optimizer.parameters())
        named: dict[str, Tensor] = {f".{number}": weight for number, weight in others if weight not in own}
        return named | dict(self._model.named_parameters())


def _numbered(prefix: str, parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        f"{prefix}.{number}.{name}": each for number, part in enumerate(parts) for name, each in part.items()
    }
