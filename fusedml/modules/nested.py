"""The nested tensors that `nn.TransformerEncoder` hands its layers in inference. They are packed sequences."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml.modules.packing import Sequences


def is_nested_batch(tensor: Tensor) -> bool:
    return tensor.is_nested and tensor.layout == torch.strided and tensor.dim() == 3


def map_packed(function: Callable[[Tensor, Sequences], Tensor], nested: Tensor) -> Tensor:
    """Applies a function that keeps the shape of [tokens, width]."""
    nested = nested.contiguous()
    sizes = nested._nested_tensor_size()
    cu_seqlens = F.pad(sizes[:, 0].cumsum(0), (1, 0)).to(nested.device)
    packed = function(nested.values().view(-1, nested.size(2)), Sequences(cu_seqlens, int(sizes[:, 0].max())))
    layout = sizes, nested._nested_tensor_strides(), nested._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(packed.flatten(), *layout)
