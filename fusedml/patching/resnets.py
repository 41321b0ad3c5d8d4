"""The forwards of other libraries' ResNet blocks, with each batch norm fused with what follows it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedml.modules.batch_norm import normalize_and_activate
from fusedml.modules.hooks import is_observed, is_plain

_TRANSFORMERS = "transformers.models.resnet.modeling_resnet"


class Unit(NamedTuple):
    """A convolution, its norm, and the activation after that and after any shortcut."""

    convolution: Any
    norm: Any
    activation: Any
    before_activation: tuple[Any, ...] = ()
    after_activation: tuple[Any, ...] = ()


class Layout(NamedTuple):
    units: list[Unit]
    has_shortcut: bool = True
    downsample: Any = None


def _depth(block: Any) -> int:
    return 3 if "conv3" in block._modules else 2


def _numbered(block: Any, name: str) -> Iterator[Any]:
    return (getattr(block, f"{name}{number}") for number in range(1, _depth(block) + 1))


def _torchvision(block: Any) -> Layout:
    pairs = zip(_numbered(block, "conv"), _numbered(block, "bn"), strict=True)
    return Layout([Unit(*pair, block.relu) for pair in pairs], True, block.downsample)


def _timm(block: Any) -> Layout:
    *first, middle, last = map(Unit, _numbered(block, "conv"), _numbered(block, "bn"), _numbered(block, "act"))
    middle = middle._replace(before_activation=(block.drop_block,), after_activation=(block.aa,))
    return Layout(
        [*first, middle, last._replace(before_activation=(block.se, block.drop_path))], True, block.downsample
    )


def _transformers_convolution(layer: Any) -> Layout:
    return Layout([Unit(layer.convolution, layer.normalization, layer.activation)], False)


def _transformers(block: Any) -> Layout | None:
    """None if the convolution layers, which this bypasses, have been hooked or replaced."""
    if not is_plain(block.layer, nn.Sequential) or not len(block.layer):
        return None
    for layer in block.layer:
        if BLOCKS.get(key_of(type(layer), patched_too=True)) is not _transformers_convolution or is_observed(layer):
            return None
    *first, last = (Unit(layer.convolution, layer.normalization, layer.activation) for layer in block.layer)
    last = last._replace(activation=block.activation, before_activation=(last.activation,))
    return Layout([*first, last], True, block.shortcut)


BLOCKS: dict[tuple[str, str], Callable[[Any], Layout | None]] = {
    ("torchvision.models.resnet", "BasicBlock"): _torchvision,
    ("torchvision.models.resnet", "Bottleneck"): _torchvision,
    ("timm.models.resnet", "BasicBlock"): _timm,
    ("timm.models.resnet", "Bottleneck"): _timm,
    (_TRANSFORMERS, "ResNetConvLayer"): _transformers_convolution,
    (_TRANSFORMERS, "ResNetBasicLayer"): _transformers,
    (_TRANSFORMERS, "ResNetBottleNeckLayer"): _transformers,
}


def key_of(kind: type, patched_too: bool = False) -> tuple[str, str]:
    if patched_too and "layout_of" in vars(kind):
        kind = kind.__mro__[1]
    return kind.__module__, kind.__name__


def in_between(unit: Unit) -> list[Any]:
    """What has to be called between the norm and the activation, and so keeps them apart."""
    return [part for part in unit.before_activation if part is not None and not is_plain(part, nn.Identity)]


def forward(layout: Layout, x: Tensor) -> Tensor:
    block_input, residual = x, None
    for count, unit in enumerate(layout.units, 1):
        x, between = unit.convolution(x), in_between(unit)
        if between:
            x = unit.norm(x)
            for part in between:
                x = part(x)
        if layout.has_shortcut and count == len(layout.units):
            residual = block_input if layout.downsample is None else layout.downsample(block_input)
        if between:
            x = unit.activation(x if residual is None else x.add_(residual))
        else:
            x = normalize_and_activate(unit.norm, x, unit.activation, residual)
        for part in unit.after_activation:
            x = part(x)
    return x
