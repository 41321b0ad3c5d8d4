"""Attention, on sequences of one length and on sequences of real, uneven lengths."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, product

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.case import OURS, Case, Problem, Provider, Trial, UnsupportedError, forward_backward
from benchmarks.lengths import sample_lengths
from fusedml import functional
from fusedml.modules.packing import Packing


def _lengths(problem: Problem) -> list[int]:
    if "length" in problem.sizes:
        return [problem["length"]] * (problem["tokens"] // problem["length"])
    return [min(length, problem["longest"]) for length in sample_lengths("wiki_en", problem["batch"])]


def _packed_inputs(problem: Problem) -> list[dict[str, Tensor]]:
    shape = (sum(_lengths(problem)), problem["heads"], problem["dim"])
    return problem.random_inputs(q=shape, k=shape, v=shape, grad=shape)


def _offsets(problem: Problem) -> tuple[Tensor, int]:
    lengths = _lengths(problem)
    return torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32, device=problem.device), max(lengths)


def _causal(problem: Problem) -> bool:
    return problem.sizes.get("causal", False)


def _ours(problem: Problem) -> Trial:
    options = (*_offsets(problem), problem.dropout, _causal(problem))
    return forward_backward(lambda q, k, v: functional.varlen_attention(q, k, v, *options), _packed_inputs(problem))


def _flash_packed(problem: Problem) -> Trial:
    offsets, longest = _offsets(problem)
    options = (offsets, offsets, longest, longest, problem.dropout, _causal(problem), False)
    flash = torch.ops.aten._flash_attention_forward
    return forward_backward(lambda q, k, v: flash(q, k, v, *options)[0], _packed_inputs(problem))


def _padded(attention: Callable[..., Tensor], problem: Problem) -> Trial:
    """On a padded batch, with a mask only if some of it is padding."""
    lengths = torch.tensor(_lengths(problem), device=problem.device)
    # Masked backends copy a mask whose rows are not aligned, so round up as a careful caller would.
    real = torch.arange(-(-int(lengths.max()) // 16) * 16, device=problem.device) < lengths[:, None]
    packing, mask = Packing.from_mask(real, None, problem.device), None if real.all() else real[:, None, None]
    inputs = [
        {name: packing.unpack(tensor).transpose(1, 2) for name, tensor in each.items()}
        for each in _packed_inputs(problem)
    ]
    options = {"attn_mask": mask, "dropout_p": problem.dropout, "is_causal": _causal(problem)}

    trial = forward_backward(lambda q, k, v: attention(q, k, v, **options), inputs)
    trial.results = lambda padded: {name: packing.pack(tensor.transpose(1, 2)) for name, tensor in padded.items()}
    return trial


_ours_padded = functools.partial(_padded, functional.scaled_dot_product_attention)


def _sdpa(backends: list[SDPBackend], problem: Problem) -> Trial:
    trial = _padded(F.scaled_dot_product_attention, problem)
    return replace(trial, run=sdpa_kernel(backends)(trial.run))


def _one_backend(backend: SDPBackend, problem: Problem) -> Trial:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch lists why each other backend was not used
            _sdpa([backend], problem).run()
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            raise UnsupportedError from error
        raise
    return _sdpa([backend], problem)


def _work(problem: Problem) -> tuple[float, float]:
    lengths, width = _lengths(problem), problem["heads"] * problem["dim"]
    pairs = sum(length**2 for length in lengths) / (2 if _causal(problem) else 1)
    # Two products forward and five backward. Four tensors pass through memory forward, and eight backward.
    return 14 * pairs * width, 12 * sum(lengths) * width * problem.dtype.itemsize


_SDPA = {
    f"sdpa-{name}": Provider(functools.partial(_one_backend, backend), gpu_only)
    for name, backend, gpu_only in (
        ("flash", SDPBackend.FLASH_ATTENTION, False),
        ("cudnn", SDPBackend.CUDNN_ATTENTION, True),
        ("efficient", SDPBackend.EFFICIENT_ATTENTION, True),
        ("math", SDPBackend.MATH, False),
    )
}
# The math backend would need tens of GiB at the longest length, so float32 goes to the efficient one on a GPU.
_reference = functools.partial(_sdpa, [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _dense_sizes(tokens: int, lengths: tuple[int, ...]) -> list[dict]:
    return [
        {"tokens": tokens, "heads": 12, "dim": 64, "length": length, "dropout": dropout, "causal": causal}
        for length, dropout, causal in product(lengths, (0.0, 0.1), (False, True))
    ]


def _ragged_sizes(batch: int) -> list[dict]:
    return [{"batch": batch, "longest": 512, "heads": 12, "dim": dim, "dropout": 0.1} for dim in (32, 64)]


CASES = [
    Case(
        "attention_ragged",
        "Attention on the lengths of English Wikipedia's paragraphs, forward and backward. "
        "SDPA and `fusedml-masked` get a padded batch.",
        {
            OURS: Provider(_ours),
            "fusedml-masked": Provider(_ours_padded),
            "flash-packed": Provider(_flash_packed, gpu_only=True),
            **_SDPA,
        },
        _reference,
        gpu_sizes=_ragged_sizes(256),
        cpu_sizes=_ragged_sizes(32),
        toy_size={"batch": 3, "longest": 40, "heads": 2, "dim": 16, "dropout": 0.1},
        work=_work,
        target=1.3,
        tokens=lambda problem: sum(_lengths(problem)),
    ),
    Case(
        "attention_dense",
        "Attention on sequences of one length, forward and backward.",
        {OURS: Provider(_ours_padded), **_SDPA},
        _reference,
        gpu_sizes=_dense_sizes(16384, (128, 512, 2048, 8192)),
        cpu_sizes=_dense_sizes(2048, (128, 512)),
        toy_size={"tokens": 32, "heads": 2, "dim": 16, "length": 16, "dropout": 0.0, "causal": True},
        work=_work,
        target=0.97,
    ),
]
