"""Cross-entropy on given logits."""

from torch import Tensor, nn

from fusedml import backend, functional
from fusedml.reference.cross_entropy import is_worth_slicing


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on the fused kernel, which makes no copy of the logits."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if backend.prefers_torch(input) and not is_worth_slicing(input):
            return super().forward(input, target)
        return functional.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
