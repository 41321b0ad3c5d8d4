"""y = dropout(layer_norm(sum of table[ids] over the tables)): BERT's word, position and type embeddings.

Backward numbers the rows of all the tables in one sequence, so that one sort serves every table's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.index_sum import index_sum
from fusedml.kernels.launch import ceil_div, differentiably, launcher, refuse_double_backward
from fusedml.kernels.layer_norm import whole_row_tile
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.dropout import draw_seed, drop_in_rows
from fusedml.kernels.pieces.normalize import normalize, normalize_backward
from fusedml.kernels.pieces.rows import load_tile, row_indices, store_partial_sum
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of, persistent_programs


@triton.jit
def _sum_lookups(table_ptrs, id_ptrs, table_sizes, row, col, rows, WIDTH: tl.constexpr):
    total = tl.zeros((row.shape[0], col.shape[1]), tl.float32)
    for i in tl.static_range(len(table_ptrs)):
        ids = tl.load(id_ptrs[i] + row, mask=row < rows, other=0).to(tl.int64)
        known = (ids >= 0) & (ids < table_sizes[i])
        tl.device_assert(known, "embedding_layer_norm: an id is outside its table")
        total += load_tile(table_ptrs[i], ids, col, known & (row < rows) & (col < WIDTH), WIDTH)
    return total


# debug=True keeps the device assert.
@triton.jit(do_not_specialize=["rows"], debug=True)
def _embedding_forward_kernel(table_ptrs, id_ptrs, table_sizes, weight_ptr, bias_ptr, seed_ptr,
                              y_ptr, stats_ptr, rows, eps, dropout_p,
                              WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    row = row_indices(tl.program_id(0), BLOCK_ROWS)
    col = tl.arange(0, BLOCK_COLS)[None, :]
    total = _sum_lookups(table_ptrs, id_ptrs, table_sizes, row, col, rows, WIDTH)
    y = normalize(total, weight_ptr, bias_ptr, stats_ptr, eps, row, col, rows, WIDTH)
    y = drop_in_rows(y, seed_ptr, dropout_p, row, col)
    tl.store(y_ptr + row * WIDTH + col, y, mask=(row < rows) & (col < WIDTH))


@triton.jit
def _store_keys(keys_ptr, id_ptrs, table_sizes, padding_id, row, rows):
    first_key = 0
    for i in tl.static_range(len(id_ptrs)):
        key = first_key + tl.load(id_ptrs[i] + row, mask=row < rows, other=0)
        tl.store(keys_ptr + i * rows + row, tl.where(key == padding_id, -1, key), mask=row < rows)
        first_key += table_sizes[i]


@triton.jit(do_not_specialize=["rows", "padding_id"])
def _embedding_backward_kernel(grad_y_ptr, table_ptrs, id_ptrs, table_sizes, weight_ptr, seed_ptr, stats_ptr,
                               grad_total_ptr, keys_ptr, partial_ptr, rows, padding_id, dropout_p,
                               WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    col = tl.arange(0, BLOCK_COLS)[None, :]
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)

    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        row = row_indices(tile, BLOCK_ROWS)
        inside = (row < rows) & (col < WIDTH)
        grad_y = drop_in_rows(load_tile(grad_y_ptr, row, col, inside, WIDTH), seed_ptr, dropout_p, row, col)
        total = _sum_lookups(table_ptrs, id_ptrs, table_sizes, row, col, rows, WIDTH)
        grad_total, weight_terms = normalize_backward(grad_y, total, weight_ptr, stats_ptr, row, col, rows,
                                                      WIDTH)
        tl.store(grad_total_ptr + row * WIDTH + col, grad_total, mask=inside)
        _store_keys(keys_ptr, id_ptrs, table_sizes, padding_id, row, rows)
        grad_weight += weight_terms
        grad_bias += grad_y

    store_partial_sum(partial_ptr, 0, grad_weight, col, WIDTH)
    store_partial_sum(partial_ptr, 1, grad_bias, col, WIDTH)


@Tunable
def embedding_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return whole_row_tile(width, per_thread=16)


@Tunable
def embedding_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return whole_row_tile(width, per_thread=8)


def _lookups(tables: list[Tensor], ids: list[Tensor]) -> tuple[tuple, tuple, tuple]:
    return tuple(tables), tuple(ids), tuple(len(table) for table in tables)


def _forward_outputs(
    tables: list[Tensor], ids: list[Tensor], out_dtype: torch.dtype, *_: Any,
) -> tuple[Tensor, Tensor]:
    rows, table = ids[0].shape[0], tables[0]
    y = table.new_empty((rows, table.shape[1]), dtype=out_dtype)
    return y, table.new_empty((rows, 2), dtype=torch.float32)


@launcher(_forward_outputs)
def embedding_forward(
    tables: list[Tensor], ids: list[Tensor], out_dtype: torch.dtype, weight: Tensor, bias: Tensor,
    seed: Tensor | None, eps: float, dropout_p: float,
) -> tuple[Tensor, Tensor]:
    y, stats = _forward_outputs(tables, ids, out_dtype)
    rows, width = y.shape
    settings = embedding_forward_settings(gpu_of(y.device), width=width, itemsize=tables[0].itemsize)
    _embedding_forward_kernel[(ceil_div(rows, settings["BLOCK_ROWS"]),)](
        *_lookups(tables, ids), weight, bias, seed, y, stats, rows, eps, dropout_p,
        WIDTH=width, sanitize_overflow=False, **settings,
    )
    return y, stats


def _backward_outputs(
    tables: list[Tensor], ids: list[Tensor], weight: Tensor, bias: Tensor, *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_tables = tables[0].new_empty((sum(table.shape[0] for table in tables), tables[0].shape[1]))
    return grad_tables, weight.new_empty(weight.shape), bias.new_empty(bias.shape)


@launcher(_backward_outputs)
def embedding_backward(
    tables: list[Tensor], ids: list[Tensor], weight: Tensor, bias: Tensor, seed: Tensor | None,
    stats: Tensor, grad_y: Tensor, dropout_p: float, padding_id: int,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_tables, grad_weight, grad_bias = _backward_outputs(tables, ids, weight, bias)
    rows, width = grad_y.shape
    gpu = gpu_of(grad_y.device)
    settings = embedding_backward_settings(gpu, width=width, itemsize=tables[0].itemsize)
    programs = persistent_programs(gpu, settings, ceil_div(rows, settings["BLOCK_ROWS"]))
    grad_total = grad_tables.new_empty((rows, width))
    keys = stats.new_empty((len(ids), rows), dtype=torch.int32)
    partial = stats.new_empty((2, programs, width))
    _embedding_backward_kernel[(programs,)](
        grad_y, *_lookups(tables, ids), weight, seed, stats, grad_total, keys, partial,
        rows, padding_id, dropout_p, WIDTH=width, **settings,
    )
    sum_partials(partial, [grad_weight, grad_bias])
    index_sum(grad_total, keys, grad_tables)
    return grad_tables, grad_weight, grad_bias


class _EmbeddingLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: list[Tensor], eps: float, dropout_p: float, padding_id: int, out_dtype: torch.dtype,
        weight: Tensor, bias: Tensor, *tables: Tensor,
    ) -> Tensor:
        seed = draw_seed(dropout_p, weight.device)
        y, stats = embedding_forward(list(tables), ids, out_dtype, weight, bias, seed, eps, dropout_p)
        ctx.save_for_backward(weight, bias, seed, stats, *tables, *ids)
        ctx.dropout_p, ctx.padding_id = dropout_p, padding_id
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        weight, bias, seed, stats, *lookups = ctx.saved_tensors
        tables, ids = lookups[: len(lookups) // 2], lookups[len(lookups) // 2 :]
        grad_tables, grad_weight, grad_bias = embedding_backward(
            tables, ids, weight, bias, seed, stats, grad_y.contiguous(), ctx.dropout_p, ctx.padding_id,
        )
        table_sizes = [table.shape[0] for table in tables]
        return None, None, None, None, None, grad_weight, grad_bias, *grad_tables.split(table_sizes)


def embedding_layer_norm(
    tables: list[Tensor], ids: list[Tensor], weight: Tensor, bias: Tensor, eps: float, dropout_p: float,
    padding_idx: int | None, out_dtype: torch.dtype,
) -> Tensor:
    ids, padding_id = [index.contiguous() for index in ids], -1 if padding_idx is None else padding_idx
    tensors = [tensor.contiguous() for tensor in (weight, bias, *tables)]
    return differentiably(_EmbeddingLayerNorm, ids, eps, dropout_p, padding_id, out_dtype, *tensors)
