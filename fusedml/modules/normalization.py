"""Layer norm, alone and with dropout and a residual."""

from typing import Any

from torch import Tensor, nn

from fusedml import backend, functional


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on the fused kernel."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested or backend.prefers_torch(input):
            return super().forward(input)
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class AddLayerNorm(nn.LayerNorm):
    """layer_norm(dropout(x) + residual) in one kernel, with `torch.nn.LayerNorm`'s arguments and keys."""

    def __init__(self, *args: Any, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
        self.dropout = dropout

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:  # type: ignore[override]
        first = -len(self.normalized_shape)
        if x.shape[first:] != self.normalized_shape or residual.shape != x.shape:
            raise ValueError(
                f"x and residual must have one shape that ends in {list(self.normalized_shape)}, "
                f"not {list(x.shape)} and {list(residual.shape)}"
            )
        weight, bias = (None if tensor is None else tensor.flatten() for tensor in (self.weight, self.bias))
        dropout_p = self.dropout if self.training else 0.0
        y = functional.add_layer_norm(x.flatten(first), residual.flatten(first), weight, bias, self.eps, dropout_p)
        return y if first == -1 else y.view(x.shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dropout={self.dropout}"
