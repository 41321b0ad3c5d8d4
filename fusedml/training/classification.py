"""What fine-tuning minimises: the cross-entropy of each sequence's label."""

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from fusedml.models import BertForSequenceClassification
from fusedml.models.bert.masked_lm import IGNORED
from fusedml.training.batches import Batches, Part, Sharing
from fusedml.training.framing import SINGLE_FRAME, Framer, Inputs
from fusedml.training.labelled import Labelled
from fusedml.training.ranks import Ranks


class Classification:
    """On one table."""

    terms = 1

    def __init__(
        self,
        model: BertForSequenceClassification,
        table: Labelled,
        tokenizer: Tokenizer,
        batch_size: int,
        sharing: Sharing,
    ) -> None:
        self.model, self.table = model, table
        lengths = table.first.lengths + SINGLE_FRAME + table.second.lengths + (table.second.lengths > 0)
        # Batches are filled by tokens. Half an example's room goes spare, on average.
        batch_tokens = round((min(batch_size, len(lengths)) + 0.5) * lengths.mean())
        self.batches = Batches(lengths, batch_tokens, sharing)
        self.framer = Framer(table.tokens, tokenizer, self.batches)

    def encode(self, part: Part, seed: int = 0, step: int = 0) -> tuple[Inputs, list[int]]:
        framed = self.framer.frame(self.table.first.take(part.members), self.table.second.take(part.members))
        firsts = self.framer.padded(framed.cu_seqlens[:-1], self.batches.part_examples, self.batches.part_tokens - 1)
        labels = self.framer.padded(self.table.labels[part.members], self.batches.part_examples, IGNORED)
        return (*self.framer.inputs(framed), firsts, labels), [len(part.members)]

    def losses(self, *inputs: Tensor) -> Tensor:
        return F.cross_entropy(self._logits(*inputs[:5]), inputs[5].long(), reduction="sum")[None]

    def evaluate(self, ranks: Ranks) -> dict[str, float]:
        sums = torch.zeros(2, dtype=torch.float64, device=ranks.device)
        for part in (part for batch in self.batches.once() for part in batch.parts):
            *inputs, labels = (tensor.to(ranks.device) for tensor in self.encode(part)[0])
            logits = self._logits(*inputs)
            sums[0] += F.cross_entropy(logits, labels.long(), reduction="sum")
            sums[1] += (logits.argmax(1) == labels).sum()
        loss, right = ranks.sum(sums.tolist())
        return {"held_out_loss": loss / len(self.table.labels), "accuracy": right / len(self.table.labels)}

    def _logits(self, *inputs: Tensor) -> Tensor:
        return self.model.logits_at(self.framer.unpack(*inputs[:4]), inputs[4]).float()
