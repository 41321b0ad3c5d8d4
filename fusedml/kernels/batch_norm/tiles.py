"""Tiles of [positions, channels] from a batch of images, in whatever order it lies in memory.

A tensor reaches a kernel as (pointer, image stride, position stride, channel stride), each with its own strides, so no
layout is ever copied into another. A tile lies within one image. Tiles are numbered through the whole batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, power_of_two
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of, persistent_programs


@triton.jit
def own_tiles(CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """This program's tile of channels, and the first and the step of its tiles of positions."""
    CHANNEL_TILES: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    return tl.program_id(0) % CHANNEL_TILES, tl.program_id(0) // CHANNEL_TILES, tl.num_programs(0) // CHANNEL_TILES


@triton.jit
def locate(tile, channel_tile, positions, CHANNELS: tl.constexpr, BLOCK_POSITIONS: tl.constexpr,
           BLOCK_CHANNELS: tl.constexpr):
    """Returns the tile's place, as (image, positions, channels), and which of its elements exist."""
    tiles_in_image = tl.cdiv(positions, BLOCK_POSITIONS)
    position = tl.cast(tile % tiles_in_image, tl.int64) * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)[:, None]
    channel = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    place = tl.cast(tile // tiles_in_image, tl.int64), position, channel
    return place, (position < positions) & (channel < CHANNELS)


@triton.jit
def _pointers(view, place):
    return view[0] + place[0] * view[1] + place[1] * view[2] + place[2].to(tl.int64) * view[3]


@triton.jit
def load(view, place, inside):
    return tl.load(_pointers(view, place), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store(view, place, inside, tile):
    tl.store(_pointers(view, place), tile, mask=inside)


@triton.jit
def per_channel(ptr, channel, absent, CHANNELS: tl.constexpr):
    if ptr is None:
        return tl.full(channel.shape, absent, tl.float32)
    else:
        return tl.load(ptr + channel, mask=channel < CHANNELS, other=absent).to(tl.float32)


@triton.jit
def channel_terms(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, channel_tile, CHANNELS: tl.constexpr,
                  BLOCK_CHANNELS: tl.constexpr):
    """Each channel's mean, 1 / standard deviation, weight / standard deviation and bias, as rows."""
    channel = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inverse_std = tl.rsqrt(per_channel(variance_ptr, channel, 1.0, CHANNELS) + eps)
    scale = inverse_std * per_channel(weight_ptr, channel, 1.0, CHANNELS)
    mean, bias = per_channel(mean_ptr, channel, 0.0, CHANNELS), per_channel(bias_ptr, channel, 0.0, CHANNELS)
    return mean, inverse_std, scale, bias


@Tunable
def batch_norm_settings(gpu: Gpu, run: int, planar: bool, itemsize: int) -> Settings:
    """`run` is how many neighbours in memory a tile can take along its inner axis."""
    across = 2048 // run
    positions, channels = (run, across) if planar else (across, run)
    return {"BLOCK_POSITIONS": positions, "BLOCK_CHANNELS": channels, "num_warps": 8}


def empty_like_result(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In the memory format that torch's batch norm would give."""
    channels_last = x.ndim in (4, 5) and x.shape[1] > 1 and x.stride(1) < x.stride(-1)
    order = [0, *range(2, x.ndim), 1] if channels_last else list(range(x.ndim))
    return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)


class Tiling:
    """How one launch covers tensors of one shape, [images, channels, ...]. The first decides the tile."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        shape = *tensors[0].shape[:2], math.prod(tensors[0].shape[2:])
        # A view, unless an input's rows were cropped or turned.
        tensors = [None if tensor is None else tensor.reshape(shape) for tensor in tensors]
        given = [tensor for tensor in tensors if tensor is not None]
        images, channels, positions = shape
        # Where each image follows on from the last, as in channels-last, the batch is one long image.
        self._joined = positions == 1 or all(each.stride(0) == positions * each.stride(2) for each in given)
        self._by_image = positions == 1
        if self._joined:
            images, positions = 1, images * positions
        planar = not self._joined and given[0].stride(2) == 1
        run = _run_along(positions) if planar else min(power_of_two(channels), 64)
        gpu = gpu_of(given[0].device)
        settings = batch_norm_settings(gpu, run=run, planar=planar, itemsize=given[0].itemsize)
        tiles = images * ceil_div(positions, settings["BLOCK_POSITIONS"])
        channel_tiles = ceil_div(channels, settings["BLOCK_CHANNELS"])
        self.views = [None if tensor is None else self._view(tensor) for tensor in tensors]
        self.sizes: dict[str, Any] = {"tiles": tiles, "positions": positions, "CHANNELS": channels, **settings}
        programs = persistent_programs(gpu, settings, tiles * channel_tiles, registers=64)
        # The programs that share each tile of channels. Together they fill the GPU, however few the channels.
        self.splits = max(programs // max(channel_tiles, 1), 1)
        self.grid = (self.splits * channel_tiles,)

    def _view(self, tensor: Tensor) -> tuple:
        image, channel, position = tensor.stride()
        return tensor, 0 if self._joined else image, image if self._by_image else position, channel


def _run_along(positions: int) -> int:
    """Of two lengths, to bound the compilations. The shorter wastes less at the end of a small image."""
    return 256 if positions > 128 else 64
