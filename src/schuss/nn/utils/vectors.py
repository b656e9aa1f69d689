"""A model's parameters as one vector."""

from collections.abc import Iterable

from schuss import core
from schuss.core import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return core.cat([parameter.flatten() for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy consecutive parts of the vector into the parameters."""
    targets = list(parameters)
    for parameter, part in zip(targets, vec.detach().split([x.numel() for x in targets]), strict=True):
        parameter.detach().copy_(part.reshape(parameter.shape))
