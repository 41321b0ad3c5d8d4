"""Trains the small CNN on Fashion-MNIST, or on any images in MNIST's four idx files, gzipped or not.

Usage: python -m examples.fashion_mnist FOLDER [--epochs 4] [--plot fashion_mnist.png]
"""

import gzip
import math
import struct
from pathlib import Path

import torch
import typer
from torch import Tensor

from examples.fit import DEVICE, fit
from fusedml import functional
from fusedml.models import SmallCNN


def read_idx(folder: Path, name: str, dims: int) -> Tensor:
    path = next((path for path in sorted(folder.glob(f"{name}?idx{dims}-ubyte*")) if path.is_file()), None)
    if path is None:
        raise typer.BadParameter(f"{folder} has no {name}-idx{dims}-ubyte")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    header = 4 + 4 * dims
    magic, *shape = struct.unpack(f">{1 + dims}I", content[:header].ljust(header))
    if magic != 0x800 + dims or len(content) != header + math.prod(shape):
        raise typer.BadParameter(f"{path} is not a whole idx file of bytes in {dims} dimension(s)")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).view(shape).to(DEVICE)


def main(folder: Path, epochs: int = 4, plot: Path = Path("fashion_mnist.png")) -> None:
    images, test_images = (read_idx(folder, f"{part}-images", 3) for part in ("train", "t10k"))
    labels, test_labels = (read_idx(folder, f"{part}-labels", 1).long() for part in ("train", "t10k"))
    torch.manual_seed(0)
    model = SmallCNN(1, int(labels.max()) + 1, images.shape[1]).to(DEVICE).to(memory_format=torch.channels_last)

    def logits(pixels: Tensor) -> Tensor:
        return model(pixels[:, None] / 255)

    def loss(batch: Tensor) -> Tensor:
        return functional.cross_entropy(logits(images[batch]), labels[batch])

    def accuracy() -> float:
        guesses = torch.cat([logits(batch).argmax(1) for batch in test_images.split(256)])
        return (guesses == test_labels).float().mean().item()

    fit(model, loss, len(images), accuracy, "test accuracy", epochs=epochs, batch_size=128, lr=3e-3, plot=plot)


if __name__ == "__main__":
    typer.run(main)
