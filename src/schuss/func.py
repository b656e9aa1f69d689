"""Transformations of functions, under the names of `torch.func`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.core.autograd.transforms import grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp
from schuss.core.loops.vmap import vmap
from schuss.nn import Module, Parameter

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]

State = Mapping[str, Tensor]


def grad_and_value(
    func: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`value_and_grad`, with its results the other way round."""
    both = value_and_grad(func, argnums, has_aux)
    return functools.wraps(func, updated=())(lambda *args, **kwargs: both(*args, **kwargs)[::-1])


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with other tensors in place of the parameters and buffers that have these keys.

    With `tie_weights`, a tensor that the module holds under several keys is replaced under all. With `strict`
    none may be left out.
    """
    dicts = parameter_and_buffer_dicts
    given = {key: x for each in ([dicts] if isinstance(dicts, Mapping) else dicts) for key, x in each.items()}
    members = dict(module._gather(lambda owner: owner._members(Tensor)))
    if unknown := given.keys() - members.keys():
        raise KeyError(f"{type(module).__name__} has no parameter or buffer {min(unknown)!r}.")
    if tie_weights:
        replaced = {members[key]: x for key, x in given.items()}
        if any(replaced[members[key]] is not x for key, x in given.items()):
            raise ValueError(
                "Tied weights were given different values. Pass `tie_weights=False` to untie them."
            )
        given = {key: replaced[old] for key, old in members.items() if old in replaced}
    if strict and (missing := module.state_dict().keys() - given.keys()):
        raise KeyError(f"There is no value for {min(missing)!r}.")
    with ExitStack() as restoring:
        for key, x in given.items():
            path, _, name = key.rpartition(".")
            owner = module.get_submodule(path)
            restoring.callback(_put, owner, name, vars(owner)[name])
            _put(owner, name, _as_parameter(x) if isinstance(members[key], Parameter) else x)
        return module(*(args if isinstance(args, tuple) else (args,)), **kwargs or {})


def _put(owner: Module, name: str, x: Tensor) -> None:
    """Asking for `vars` anew each time tells compiled functions to look again."""
    vars(owner)[name] = x


def _as_parameter(x: Tensor) -> Tensor:
    """A view with the history of `x`, which `parameters()` lists."""
    view = core.as_tensor(x).unsqueeze(0).squeeze(0)
    view.__class__ = Parameter
    return view


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like models, each stacked into a new leaf for `vmap` to map over."""

    def stacked(states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        if not states or any(state.keys() != states[0].keys() for state in states):
            raise ValueError("`stack_module_state` needs one model or more, all with the same keys.")
        return {
            key: core.stack([state[key].detach() for state in states]).requires_grad_(x.requires_grad)
            for key, x in states[0].items()
        }

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])
