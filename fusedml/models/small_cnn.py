"""A small image classifier: convolution, batch norm, ReLU and pooling a few times over, and two linear layers."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fusedml.modules import BatchNorm2d
from fusedml.modules.batch_norm import normalize_and_activate


class SmallCNN(nn.Module):
    """For square images of `image_size`, which each of the `widths` halves."""

    def __init__(
        self,
        in_channels: int = 1,
        num_classes: int = 10,
        image_size: int = 28,
        widths: Sequence[int] = (32, 64),
        dropout: float = 0.25,
    ) -> None:
        super().__init__()
        if not widths or not (side := image_size >> len(widths)):
            raise ValueError(f"an image of size {image_size} cannot be halved once for each of the widths {widths}")
        pairs = zip((in_channels, *widths), widths, strict=False)
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=False) for pair in pairs)
        self.norms = nn.ModuleList(map(BatchNorm2d, widths))
        hidden = 2 * widths[-1]
        self.head = nn.Sequential(
            nn.Linear(widths[-1] * side**2, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, num_classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            images = F.max_pool2d(normalize_and_activate(norm, convolution(images)), 2)
        return self.head(images.flatten(1))
