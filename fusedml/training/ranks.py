"""The processes of a data-parallel run, as torchrun starts them. A run by itself is the case of one."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedml.models.folder import replacing

# The others wait while the leader tokenizes, which can take hours.
_PATIENCE = timedelta(days=1)
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class Ranks:
    """Host values go by gloo, so agreeing on them never waits for a GPU. Nothing is sent as a pickle."""

    device: torch.device
    rank: int = 0
    size: int = 1
    first_on_machine: bool = True
    device_group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total)
        return total.tolist()

    def sum_in_place(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.device_group)

    def copy_from_leader(self, tensors: Sequence[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0, group=self.device_group)

    def from_leader(self, content: Any) -> Any:
        """The leader's `content`, which has to fit in JSON."""
        return content if self.size == 1 else json.loads(self._bytes_from_leader(json.dumps(content).encode()))

    def file_from_leader(self, path: Path) -> None:
        """Copies the leader's file to `path` on each machine that lacks it."""
        size = self.from_leader(path.stat().st_size if self.leads else None)
        lacks = self.first_on_machine and not (path.is_file() and path.stat().st_size == size)
        if not self.sum([lacks])[0]:
            return
        with ExitStack() as stack:
            source = stack.enter_context(path.open("rb")) if self.leads else None
            copy = stack.enter_context(stack.enter_context(replacing(path)).open("wb")) if lacks else None
            while chunk := self._bytes_from_leader(source.read(_CHUNK_BYTES) if source else b""):
                if copy:
                    copy.write(chunk)
        dist.barrier()

    def _bytes_from_leader(self, content: bytes) -> bytearray:
        size = int(self.sum([len(content) if self.leads else 0])[0])
        received = bytearray(content) if self.leads else bytearray(size)
        if size:
            dist.broadcast(torch.frombuffer(received, dtype=torch.uint8), 0)
        return received


@contextmanager
def joined() -> Iterator[Ranks]:
    """Takes this process's GPU, if there is one, and meets the other processes, if there are any."""
    size, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if local_rank >= (gpus := torch.cuda.device_count()):
            raise ValueError(f"this machine has {gpus} GPU(s), so --nproc-per-node can be at most that")
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if size == 1:
        yield Ranks(device)
        return
    dist.init_process_group("gloo", timeout=_PATIENCE)
    group = dist.new_group(backend="nccl", timeout=_PATIENCE) if device.type == "cuda" else None
    yield Ranks(device, dist.get_rank(), size, local_rank == 0, group)
    # Not after an error, when the others may never come. A process that exits straight from a sum can be aborted
    # by gloo's thread, which still holds the tensor.
    dist.barrier()
    dist.destroy_process_group()
