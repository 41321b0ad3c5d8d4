"""Lists each launch in a piece of work, with the bytes and FLOPs that it cannot do without."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from fusedml.kernels import multi_tensor

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "promote_types")
_READS_ONLY_WHAT_IT_RETURNS = {"index_select", "embedding", "gather"}
_READS_NOTHING = {"new_zeros", "zeros_like", "ones_like", "new_full"}
_PRODUCTS_IN_ATTENTION = {"attention_forward": 2, "attention_query_gradient": 3, "attention_key_gradient": 4}
# The argument that holds the weights, and how many products with them the kernel makes.
_PRODUCTS_WITH_WEIGHT = {
    "joint_linear": ("weight_ptrs", 1),
    "joint_linear_backward": ("weight_ptrs", 1),
    "linear_norm_forward": ("weight_ptr", 1),
    "linear_norm_backward": ("weight_ptr", 1),
    "feed_forward": ("up_ptr", 2),
    "feed_forward_backward": ("up_ptr", 3),
    "logit_statistics": ("weight_ptr", 1),
    "class_gradient": ("weight_ptr", 2),
}
# Longer than the host takes to reach the next launch, so that the GPU's clock never counts the host's time.
_HEAD_START_CYCLES = 2_000_000


@dataclass
class Launch:
    name: str
    bytes: float
    flops: float
    seconds: Callable[[], float]  # to be called once the device has finished


def _distinct_bytes(values: Any) -> int:
    tensors = {id(value): value for value in tree_leaves(values) if isinstance(value, Tensor)}
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors.values())


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], float]]:
    if device.type != "cuda":
        before = time.perf_counter()
        result = work()
        elapsed = time.perf_counter() - before
        return result, lambda: elapsed
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    result = work()
    end.record()
    return result, lambda: start.elapsed_time(end) / 1e3


class _TorchLaunches(TorchDispatchMode):
    def __init__(self, launches: list[Launch], device: torch.device) -> None:
        super().__init__()
        self.launches, self.device = launches, device

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.is_view or name.startswith(_NO_KERNEL) or op.namespace != "aten":
            return op(*args, **kwargs)
        result, seconds = timed(lambda: op(*args, **kwargs), self.device)
        size = _distinct_bytes(result if name in _READS_NOTHING else (args, kwargs, result))
        if name in _READS_ONLY_WHAT_IT_RETURNS:
            size = 2 * _distinct_bytes(result)
        if name == "index_add_":  # which reads and writes only the rows that it adds to
            size = 3 * _distinct_bytes(args[3])
        count_flops = flop_registry.get(op.overloadpacket)
        flops = count_flops(*args, **kwargs, out_val=result) if count_flops else 0
        self.launches.append(Launch(f"torch {name}", size, flops, seconds))
        return result


def _kernel_cost(name: str, given: dict[str, Any], by_address: list, length: int) -> tuple[float, float]:
    size = _distinct_bytes(given)
    if name in _PRODUCTS_IN_ATTENTION:
        products = _PRODUCTS_IN_ATTENTION[name] + (name == "attention_key_gradient" and given["delta_ptr"] is None)
        return size, 2 * products * given["q_matrix"][0].numel() * length
    if name in _PRODUCTS_WITH_WEIGHT:
        argument, products = _PRODUCTS_WITH_WEIGHT[name]
        products += given.get("mixture_ptr") is not None
        return size, 2 * products * given["rows"] * sum(weight.numel() for weight in tree_leaves(given[argument]))
    if name == "logit_gradient":
        classes = min(given["slice_width"], given["classes"] - given["first_class"])
        unread = _distinct_bytes((given["weight_ptr"], given["partial_ptr"])) * (1 - classes / given["classes"])
        return size - unread, 2 * given["hidden_ptr"].numel() * classes
    if name == "optimizer_step":  # everything but the gradients is read and written
        return 2 * _distinct_bytes(by_address) - _distinct_bytes(by_address[1]), 0
    return size + (_distinct_bytes(by_address) if name == "block_norm" else 0), 0


@contextmanager
def recorded_costs(device: torch.device, sequence_length: int) -> Iterator[list[Launch]]:
    """On the meta device nothing runs, and only the counts mean anything."""
    launches: list[Launch] = []
    by_address: list = []
    run, addresses_of = triton.JITFunction.run, multi_tensor._addresses_of

    def record_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.__name__.removeprefix("_").removesuffix("_kernel")
        result, seconds = timed(lambda: device.type == "meta" or run(kernel, *args, **kwargs), device)
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        launches.append(Launch(name, *_kernel_cost(name, given, by_address, sequence_length), seconds))
        return result

    def record_addresses(operands: Any) -> Any:
        by_address[:] = operands
        return addresses_of(operands)

    with (
        mock.patch.object(triton.JITFunction, "run", record_kernel),
        mock.patch.object(multi_tensor, "_addresses_of", record_addresses),
        _TorchLaunches(launches, device),
    ):
        yield launches
