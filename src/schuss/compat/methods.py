"""The methods of PyTorch's tensors that are boilerplate here, or missing."""

from typing import NoReturn

from schuss.compat import cures
from schuss.core import Tensor

_BOILERPLATE = {
    **dict.fromkeys(
        ("is_meta", "is_mkldnn", "is_mps", "is_nested", "is_quantized", "is_xla", "is_xpu"), False
    ),
    "layout": "strided",
    "is_complex": lambda x: False,
    "is_pinned": lambda x: False,
    "pin_memory": lambda x: x,
    "record_stream": cures.ignored,
    "get_device": lambda x: 0 if x.is_cuda else -1,
    "share_memory_": cures.refusing("Sharing a tensor between processes", cures.RANKS),
}

# Named one by one, since a `__getattr__` on the class would slow down every attribute that is there.
_MISSING = """
H angle apply_ as_strided as_strided_ as_strided_scatter as_subclass bfloat16 ccol_indices cdouble cfloat
chalf char coalesce col_indices conj conj_physical conj_physical_ const_data_ptr crow_indices dense_dim
dequantize diagonal_scatter dim_order eig float_power_ frexp gcd gcd_ geqrf grad_dtype half hardshrink
hash_tensor heaviside_ i0 i0_ igamma igamma_ igammac igammac_ imag index indices int_repr ipu is_coalesced
is_conj is_distributed is_inference is_ipu is_maia is_mtia is_neg is_nonzero is_same_size is_set_to
is_shared is_signed is_sparse_csr is_vulkan isreal istft lcm lcm_ ldexp_ lstsq lu lu_solve mH map2_ map_
module_load mtia mvlgamma_ name narrow_copy new_empty_strided nextafter nextafter_ nonzero_static orgqr
ormqr output_nr polygamma polygamma_ prelu put put_ q_per_channel_axis q_per_channel_scales
q_per_channel_zero_points q_scale q_zero_point qr qscheme real reinforce resize resize_as resize_as_sparse_
resolve_conj resolve_neg retains_grad row_indices select_scatter set_ short slice_inverse slice_scatter smm
solve sparse_dim sparse_mask sparse_resize_ sparse_resize_and_clear_ sspaddmm stft storage_offset
storage_type stride symeig to_mkldnn to_padded_tensor to_sparse_bsc to_sparse_bsr to_sparse_csc
triangular_solve unsafe_chunk unsafe_split unsafe_split_with_sizes untyped_storage values volatile xpu
"""


class _Missing:
    """An attribute that is not there, and says why."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(cures.explain("Tensor", self._name))


def install() -> None:
    for name, value in ({name: _Missing(name) for name in _MISSING.split()} | _BOILERPLATE).items():
        if not hasattr(Tensor, name):
            setattr(Tensor, name, value)
