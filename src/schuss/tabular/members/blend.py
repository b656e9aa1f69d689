"""The members as one module, which predicts their part of the ensemble's outputs."""

from collections.abc import Mapping, Sequence
from typing import Self

from schuss import core, nn
from schuss.core import Tensor
from schuss.core.jit.warmup import on_numpy
from schuss.tabular.members.kernel import Kernel
from schuss.tabular.members.linear import Linear
from schuss.tabular.members.member import Member
from schuss.tabular.members.trees import Trees
from schuss.tabular.network import Design
from schuss.tabular.stored import require

_KINDS: dict[str, type[Member]] = {"linear model": Linear, "Gaussian process": Kernel, "boosted trees": Trees}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class Blend(nn.Module):
    """It maps (rows, inputs) to (rows, outputs). The networks' outputs times their weights are added."""

    members: Sequence[Member]
    network_weights: Tensor  # (outputs,)
    mix: Tensor  # (the members' scores, outputs)
    offsets: Tensor

    def __init__(
        self, members: Sequence[Member], network_weights: Tensor, mix: Tensor, offsets: Tensor
    ) -> None:
        super().__init__()
        self.add_module("members", nn.ModuleList(members))
        self.register_buffer("network_weights", network_weights)
        self.register_buffer("mix", mix)
        self.register_buffer("offsets", offsets)

    @property
    def kinds(self) -> list[str]:
        return [_NAMES[type(each)] for each in self.members]

    @classmethod
    @on_numpy()
    def restored(cls, kinds: Sequence[str], weights: Mapping[str, Tensor], design: Design) -> Self:
        def under(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)
            }

        members = [
            _KINDS[kind](**{name: each.numpy() for name, each in under(f"members.{index}.").items()})
            for index, kind in enumerate(kinds)
        ]
        blend = cls(members, weights["network_weights"], weights["mix"], weights["offsets"])
        require(all(each.isfinite().all() for each in weights.values()), "a member's weights are lost")
        row = core.zeros(1, design.inputs)
        fits = all(each.embed(row)[0].shape == each.sources.shape == each.average.shape for each in members)
        outputs = blend(row) * blend.network_weights
        require(fits and outputs.shape == (1, design.outputs), "the blend is for other columns")
        return blend

    def forward(self, x: Tensor) -> Tensor:
        return core.cat([member(x) for member in self.members], 1) @ self.mix + self.offsets
