"""The base class of optimisers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.jit.guards import unobserved_unless_extended
from schuss.core.jit.guards.classes import is_own
from schuss.core.jit.versioned import Bookkeeping, WatchedDict, WatchedList, namespace_of
from schuss.optim.group import ParamGroup
from schuss.optim.parts import Slope, square_norm
from schuss.optim.stepper import Stepper

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
Rate = float | str  # or "auto"


class Cache(Bookkeeping):
    """Holds what is no part of its owner's state. Copies start empty, and compiled functions ignore it."""

    def __init__(self) -> None:
        self.entries: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x) for name, x in state.items()}


class Optimizer(core.Watched):
    """A subclass passes its settings as `defaults`, and writes `update` in tensor code.

    The settings `weight_decay`, `decoupled_weight_decay` and `maximize` are applied here. One that writes
    `step` instead, as in PyTorch, gives its settings their meanings, and keeps what it likes in `state`.
    """

    fused = False  # whether an eager loop compiles `step` at once, and not when it has become hot

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                f"An optimiser takes tensors or groups of them, such as model.parameters(), "
                f"not a {type(params).__name__}."
            )
        given: list[Any] = list(params)
        if not given:
            raise ValueError("The optimiser got no parameters. A generator of them can be used only once.")
        self.defaults: dict[str, Any] = WatchedDict(None, defaults)
        self.cache = Cache()  # for compiled steps
        self.param_groups: list[ParamGroup] = WatchedList()
        self.state: defaultdict[Tensor, dict[str, Tensor]] = WatchedDict(WatchedDict)
        for group in given if isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        if params and all(isinstance(each, tuple) for each in params):  # from `named_parameters`
            param_group = {**param_group, "param_names": [name for name, _ in params]}
            params = [weight for _, weight in params]
        for weight in params:
            if not isinstance(weight, Tensor) or weight.dtype.kind != "f":
                raise TypeError(f"An optimiser trains floating-point tensors, not {weight!r}.")
            if not weight.is_leaf:
                raise ValueError(
                    "An optimiser got a tensor that was computed from others, which never has a gradient. "
                    "Make it a leaf with nn.Parameter(tensor)."
                )
        everything = [*self.parameters(), *params]
        if len(set(everything)) < len(everything):
            raise ValueError("A parameter is listed twice, so each step would move it twice.")
        settings = {**self.defaults, **param_group, "params": WatchedList(params)}
        group = ParamGroup(settings, checked=not self._has_own_step())
        self._check(group)
        self.param_groups.append(group)

    def _has_own_step(self) -> bool:
        return type(self).update is Optimizer.update and not is_own(type(self).step.__module__)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Python's own default, for subclasses to call."""
        vars(self).update(state)

    def _check(self, group: ParamGroup) -> None:
        """Refuse settings that are wrong for this method."""

    def parameters(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        core.autograd.zero_grad(self.parameters(), set_to_none)

    # Stepping

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update every parameter that has a gradient. A frozen one has none once `zero_grad` has run."""
        loss = None if closure is None else core.enable_grad()(closure)()
        if any(group.awaits_rate for group in self.param_groups):
            raise ValueError(
                'lr="auto" is chosen by schuss.fit, which can try rates out. '
                "In a loop of your own, give a number."
            )
        if tracing.active():
            is_replaced = "update" in namespace_of(self)
            with nullcontext() if is_replaced else unobserved_unless_extended(Optimizer, Tensor):
                self._step()
            return loss
        if Optimizer not in self.cache.entries:  # a user's own `update` may do anything
            self.cache.entries[Optimizer] = Stepper(may_compile=is_own(type(self).update.__module__))
        self.cache.entries[Optimizer].run(self._step, self.parameters(), self.fused)
        return loss

    def _step(self) -> None:
        with core.no_grad():
            work = [(group, slopes) for group in self.param_groups if (slopes := self._slopes(group))]
            everyone = [slope for _, slopes in work for slope in slopes]
            for group, slopes in work:
                if "weight_decay" in group.switched_on and not self._penalises(group):
                    kept = 1 - group.numbers["lr"] * group.numbers["weight_decay"]
                    for slope in slopes:
                        slope.weight.mul_(kept)
                self.update(group, slopes, everyone)

    def update(self, group: ParamGroup, slopes: Sequence[Slope], everyone: Sequence[Slope]) -> None:
        """Move the weights of `slopes` in place. `everyone` has those of the other groups too."""
        raise NotImplementedError

    def all_slopes(self) -> list[Slope]:
        """The gradients that a step would follow, with the penalty's part."""
        return [slope for group in self.param_groups for slope in self._slopes(group)]

    def _slopes(self, group: ParamGroup) -> list[Slope]:
        slopes, maximizes, penalises = [], group.get("maximize"), self._penalises(group)
        for position, weight in enumerate(group["params"]):
            if (gradient := weight.grad) is not None:
                if maximizes:
                    gradient = -gradient
                if penalises:
                    gradient = gradient + weight * group.numbers["weight_decay"]
                slopes.append(Slope(position, weight, gradient))
        return slopes

    def _penalises(self, group: ParamGroup) -> bool:
        return "weight_decay" in group.switched_on and not group.get("decoupled_weight_decay")

    def penalty(self) -> Tensor:
        """`½ λ‖w‖²`: what weight decay adds to the function being minimised, unless it is decoupled."""
        total = core.zeros((), dtype=core.float64)
        for group in filter(self._penalises, self.param_groups):
            trained = (weight for weight in group["params"] if weight.requires_grad)
            total = total + group.numbers["weight_decay"] / 2 * square_norm(trained)
        return total

    # State

    def slot(self, weight: Tensor, name: str, like: Tensor | None = None) -> Tensor:
        """The lasting tensor `state[weight][name]`. It starts as zeros like `like`, or like the weight.

        It follows the weight to another device.
        """
        like, state = weight if like is None else like, self.state[weight]
        if name not in state or state[name].dtype != like.dtype or state[name].device != weight.device:
            with tracing.suspended():
                known = state[name] if name in state else core.zeros(like.shape, device=weight.device)
                state[name] = known.to(weight.device, like.dtype)
        return state[name]

    def count_step(self, group: ParamGroup, slopes: Sequence[Slope]) -> Tensor:
        """How many steps each of the group's parameters has taken, this one included."""
        if len(group.steps) != len(group["params"]):
            raise ValueError(
                "A group's list of parameters has been changed. Use add_param_group for new ones."
            )
        for slope in slopes:
            if not self.state.get(slope.weight):  # the user may have cleared it
                with tracing.suspended():
                    group.steps[slope.position] = 0
        if len(slopes) == len(group["params"]):
            return group.steps.add_(1)
        stepping = {slope.position for slope in slopes}
        return group.steps.add_(core.tensor([position in stepping for position in range(len(group.steps))]))

    def reset(self) -> None:
        """Forget past gradients. The settings stay."""
        for state in self.state.values():
            for tensor in state.values():
                tensor.zero_()
        for group in self.param_groups:
            group.steps.zero_()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state and the settings, in PyTorch's form: parameters go by their numbers."""
        numbers = {weight: number for number, weight in enumerate(self.parameters())}
        state: dict[int, dict[str, Tensor]] = {}
        for group in self.param_groups:
            for weight, steps in zip(group["params"], group.steps.tolist(), strict=True):
                counted = {"step": core.tensor(steps, dtype=core.float64)} if steps else {}
                if held := counted | _copied(self.state[weight]):
                    state[numbers[weight]] = held
        groups = [
            {**group.settings(), "params": [numbers[weight] for weight in group["params"]]}
            for group in self.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved_groups = state_dict["param_groups"]
        states = self._matched(saved_groups, state_dict["state"])
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
        if self._has_own_step():
            self.state.clear()
            self.state.update({weight: WatchedDict(None, state) for weight, state in states.items() if state})
            return
        self.reset()
        for group in self.param_groups:
            for position, weight in enumerate(group["params"]):
                if state := states[weight]:
                    group.steps[position] = state.pop("step", 1)
                for name, value in state.items():
                    self.slot(weight, name, value).copy_(value)

    def _matched(
        self, groups: Sequence[Mapping[str, Any]], state: Mapping[int, Mapping[str, Any]]
    ) -> dict[Tensor, dict[str, Tensor]]:
        """Each parameter's saved state. A mismatch raises before anything is loaded."""
        saved_sizes, sizes = (
            [len(group["params"]) for group in each] for each in (groups, self.param_groups)
        )
        if saved_sizes != sizes:
            raise ValueError(f"The saved groups have {saved_sizes} parameters, and this optimiser's {sizes}.")
        numbers = [number for group in groups for number in group["params"]]
        matched: dict[Tensor, dict[str, Tensor]] = {}
        for number, weight in zip(numbers, self.parameters(), strict=True):
            if self._has_own_step():
                matched[weight] = _copied(state.get(number, {}))
                continue
            matched[weight] = {name: core.tensor(value) for name, value in state.get(number, {}).items()}
            for name, value in matched[weight].items():
                if value.shape not in ((), weight.shape):
                    raise ValueError(
                        f"The saved {name} of parameter {number} has shape {value.shape}, "
                        f"and the parameter {weight.shape}. The state comes from another model."
                    )
        return matched

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.param_groups))})"
