"""ResNet-18, 34 and 50, with torchvision's keys. Convolutions are torch's."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fusedml.modules import BatchNorm2d
from fusedml.modules.batch_norm import normalize_and_activate


class Block(nn.Module):
    """Convolutions, each given as (channels, size, stride), and a shortcut round them."""

    def __init__(self, channels: int, convolutions: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, width, total_stride = len(convolutions), channels, 1
        for number, (out_channels, size, stride) in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", nn.Conv2d(width, out_channels, size, stride, size // 2, bias=False))
            self.add_module(f"bn{number}", BatchNorm2d(out_channels))
            width, total_stride = out_channels, total_stride * stride
        self.downsample = None
        if (width, total_stride) != (channels, 1):
            self.downsample = nn.Sequential(nn.Conv2d(channels, width, 1, total_stride, bias=False), BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        for number in range(1, self.depth + 1):
            convolution, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            x = normalize_and_activate(norm, convolution(x), residual=shortcut if number == self.depth else None)
        return x


class ResNet(nn.Module):
    """`depths` counts the blocks in each of the four stages. As in torchvision, a bottleneck strides in its middle."""

    def __init__(self, depths: Sequence[int], bottleneck: bool, num_classes: int = 1000) -> None:
        super().__init__()
        if len(depths) != 4 or min(depths) < 1:
            raise ValueError(f"depths must be four positive numbers, not {depths}")
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks, width = nn.Sequential(), 64 << stage
            for index in range(depth):
                middle = width, 3, 2 if stage and not index else 1
                convolutions = [(width, 1, 1), middle, (4 * width, 1, 1)] if bottleneck else [middle, (width, 3, 1)]
                blocks.append(Block(channels, convolutions))
                channels = convolutions[-1][0]
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(normalize_and_activate(self.bn1, self.conv1(images)), 3, 2, 1)
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.mean((2, 3)))


def resnet18(num_classes: int = 1000) -> ResNet:
    return ResNet((2, 2, 2, 2), False, num_classes)


def resnet34(num_classes: int = 1000) -> ResNet:
    return ResNet((3, 4, 6, 3), False, num_classes)


def resnet50(num_classes: int = 1000) -> ResNet:
    return ResNet((3, 4, 6, 3), True, num_classes)
