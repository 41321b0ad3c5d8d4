"""torch's linear, by the fastest route that torch has for this processor."""

import torch
import torch.nn.functional as F
from torch import Tensor

# torch multiplies float32 matrices with MKL, and convolves with oneDNN. On an AMD processor with AVX-512 the
# same product runs twice as fast as a 1x1 convolution.
_CONVOLUTION_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
# oneDNN spends up to a millisecond preparing each new shape, which a smaller product would not win back.
_FEWEST_MULTIPLICATIONS = 2**26
# It also rearranges the weight, and its gradient, at every call. With fewer rows than this allows, that took longer.
_MOST_WEIGHTS_FOR_ROWS_SQUARED = {"inference": 256, "training": 32}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (
        _CONVOLUTION_IS_FASTER
        and x.is_cpu
        and not torch.compiler.is_compiling()
        and x.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
        and x.dtype == weight.dtype == torch.float32
        and weight.shape[1:] == x.shape[-1:]
        and _has_enough_rows(x, weight)
    ):
        return F.linear(x, weight, bias)
    channels_last_image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    # Dilating one element changes nothing, except that torch then uses oneDNN on a single thread too.
    y = F.conv2d(channels_last_image, weight[:, :, None, None], bias, dilation=(2, 1))
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], weight.shape[0])


def _has_enough_rows(x: Tensor, weight: Tensor) -> bool:
    use = "training" if weight.requires_grad and torch.is_grad_enabled() else "inference"
    return weight.numel() <= _MOST_WEIGHTS_FOR_ROWS_SQUARED[use] * (x.numel() // x.shape[-1]) ** 2
