"""Lets one launch work through many tensors, by a table of their addresses.

The table is int64, with a column for each tensor. Row 0 holds the index of its first block, row 1 its number
of elements, and each further row the address of one operand (parameter, gradient, moment and so on).
"""

import functools
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class AddressTable(NamedTuple):
    table: Tensor
    tensors: int
    blocks: int
    aligned: bool  # every address is a multiple of 16 bytes


def address_table(operands: Sequence[Sequence[Tensor]], block: int) -> AddressTable:
    """operands[i][j] is operand i of tensor j. Each is dense, and laid out as operands[0][j] is."""
    device = operands[0][0].device
    sizes = tuple(map(Tensor.numel, operands[0]))
    addresses = _addresses_of(operands)
    # A graph must own its table: a cached one could be evicted, and one made now is filled only on replay.
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return _upload(sizes, addresses, block, device)
    return _upload_once(sizes, addresses, block, device, torch.cuda.current_stream(device))


def _addresses_of(operands: Sequence[Sequence[Tensor]]) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, chain.from_iterable(operands)))


def _upload(
    sizes: tuple[int, ...], addresses: tuple[int, ...], block: int, device: torch.device,
) -> AddressTable:
    *first_blocks, blocks = accumulate((ceil_div(size, block) for size in sizes), initial=0)
    # From pinned memory the copy does not wait for the device, and a CUDA graph can capture it.
    host = torch.tensor([*first_blocks, *sizes, *addresses], device="cpu", pin_memory=device.type == "cuda")
    aligned = not any(address % 16 for address in addresses)
    return AddressTable(host.to(device, non_blocking=True), len(sizes), blocks, aligned)


@functools.lru_cache(maxsize=64)
def _upload_once(
    sizes: tuple[int, ...], addresses: tuple[int, ...], block: int, device: torch.device,
    stream: torch.cuda.Stream,
) -> AddressTable:
    """torch's allocator tends to give gradients the same addresses at every step."""
    return _upload(sizes, addresses, block, device)


@triton.jit
def find_block(table_ptr, tensors, BLOCK: tl.constexpr):
    """Returns this program's column of the table, its block's offset, and the elements left from there."""
    low, high = tl.cast(0, tl.int32), tensors
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table_ptr + middle) <= tl.program_id(0)
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    offset = (tl.program_id(0) - tl.load(table_ptr + low)) * BLOCK
    return table_ptr + low, offset, tl.load(table_ptr + tensors + low) - offset


@triton.jit
def operand(column_ptr, tensors, index, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    ptr = tl.load(column_ptr + (2 + index) * tensors).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        ptr = tl.multiple_of(ptr, 16)
    return ptr
