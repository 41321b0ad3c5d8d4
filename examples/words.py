"""Words as ids, for the two LSTM examples."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples.fit import DEVICE


class Vocabulary:
    """Whatever was seen only once shares id 0, so that the model learns what to do with something new."""

    def __init__(self, items: Iterable[Hashable]) -> None:
        common = [item for item, count in Counter(items).items() if count > 1]
        self._ids = {item: index for index, item in enumerate(common, 1)}

    def __len__(self) -> int:
        return 1 + len(self._ids)

    def ids(self, items: Iterable[Hashable]) -> list[int]:
        return [self._ids.get(item, 0) for item in items]


def padded(sequences: Sequence[Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
    """The batch's sequences, and their lengths."""
    chosen = [sequences[index] for index in batch.tolist()]
    return pad_sequence(chosen, batch_first=True).to(DEVICE), torch.tensor(list(map(len, chosen)))
