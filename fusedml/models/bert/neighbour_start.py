"""Starting weights with which attention heads already look at neighbouring tokens.

From BERT's own start, a small model ignores context for thousands of steps, until it has learned what a
position is. This start skips that plateau. Only values change, so the result is still a stock BERT.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fusedml.models.bert.layers import Attention
from fusedml.models.bert.masked_lm import BertForMaskedLM, BertForPreTraining

# Where the first heads of each layer look, relative to their own token. Any further heads stay random.
_OFFSETS = (-1, 1, -2, 2)
_PAIRS = 16
_DIMS = 2 * _PAIRS
_GAIN = 2.2
_WORD_SCALE = 0.12
_VALUE_GAIN = 0.57
# Of the positions, at width 128 and at most. A wider model's early updates wash out a faint signal before its heads
# have sharpened, and it then stays on the plateau.
_AMPLITUDE, _MAX_AMPLITUDE = 0.05, 0.15
_TUNED_WIDTH = 128


@torch.no_grad()
def start_on_neighbours(
    model: BertForMaskedLM | BertForPreTraining, log_frequencies: Tensor, word_vectors: Callable[[int], Tensor]
) -> None:
    """Changes a fresh model in place. `log_frequencies` is each token's log share of the corpus, and
    `word_vectors` gives each token a vector of the width that it is asked for, with a mean square of 1.
    """
    config, embeddings = model.config, model.bert.embeddings
    head_size = config.hidden_size // config.num_attention_heads
    if head_size < _DIMS:
        raise ValueError(f"starting on neighbours needs heads of at least {_DIMS} dimensions, not {head_size}")

    # Radians for each position. Evenly spaced, they would all come round together every 65 positions.
    rates = 0.1 + 2.9 * torch.linspace(0, 1, _PAIRS) ** 1.4
    angles = torch.arange(config.max_position_embeddings)[:, None] * rates
    amplitude = min(_AMPLITUDE * max(config.hidden_size / _TUNED_WIDTH, 1), _MAX_AMPLITUDE)
    # The first dimensions carry the position alone, and the rest the word alone.
    embeddings.position_embeddings.weight.zero_()[:, :_DIMS] = amplitude * torch.cat([angles.cos(), angles.sin()], 1)
    embeddings.word_embeddings.weight[:, :_DIMS] = 0
    # Added to the random values, which keep apart two words that have only ever had the same neighbours.
    if words := config.hidden_size - _DIMS:
        embeddings.word_embeddings.weight[:, _DIMS:] += _WORD_SCALE * word_vectors(words)
    embeddings.token_type_embeddings.weight.zero_()

    for block in (module for module in model.modules() if isinstance(module, Attention)):
        attention = block.self
        # Larger than BERT's at small widths, so that what a head finds is felt from the first step.
        for linear in (attention.value, block.output.dense):
            linear.weight.normal_(std=_VALUE_GAIN * config.hidden_size**-0.5)
        for head, offset in enumerate(_OFFSETS[: config.num_attention_heads]):
            rows = slice(head * head_size, head * head_size + _DIMS)
            # Position p's query is then position p + offset's key, where their product peaks.
            attention.query.weight[rows].zero_()[:, :_DIMS] = _GAIN * _rotation(rates * offset)
            attention.key.weight[rows].zero_()[:, :_DIMS] = _GAIN * torch.eye(_DIMS)

    model.cls.predictions.transform.LayerNorm.weight.fill_(min((_TUNED_WIDTH / config.hidden_size) ** 0.5, 1))
    model.cls.predictions.decoder.bias.copy_(log_frequencies)


def _rotation(angles: Tensor) -> Tensor:
    """Takes (cos a, sin a) to (cos(a + angles), sin(a + angles))."""
    cos, sin = angles.cos().diag(), angles.sin().diag()
    return torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
