"""Helpers for a training loop of one's own."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.nn.utils import parametrizations, parametrize, rnn
from schuss.nn.utils.clipping import (
    clip_grad_norm,
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from schuss.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from schuss.nn.utils.vectors import parameters_to_vector, vector_to_parameters
from schuss.nn.utils.weight_norm import remove_weight_norm, weight_norm

__all__ = [
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]

if not TYPE_CHECKING:
    __getattr__ = namespaces.fallback(__name__)
