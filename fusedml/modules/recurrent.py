"""LSTM, GRU and RNN, with one more argument than torch's: `recurrent_dropout`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedml import backend, functional, reference
from fusedml.functional import RecurrentWeights
from fusedml.functional._checks import check_probability
from fusedml.modules.hooks import is_plain_tensor

_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}
# The kernels fold a projection into the recurrent weights. Past this many units that costs more than it saves.
_MOST_PROJECTED_UNITS = 1024


class _Fused(nn.RNNBase):
    recurrent_dropout = 0.0  # for a layer that `patch` has swapped

    def __init__(self, *args: Any, recurrent_dropout: float = 0.0, **kwargs: Any) -> None:
        check_probability("recurrent_dropout", recurrent_dropout)
        super().__init__(*args, **kwargs)
        self.recurrent_dropout = recurrent_dropout

    def forward(self, input: Any, hx: Any = None) -> Any:
        return _run(self, input, hx) if _takes(self, input, hx) else super().forward(input, hx)

    def extra_repr(self) -> str:
        return super().extra_repr() + (
            f", recurrent_dropout={self.recurrent_dropout}" if self.recurrent_dropout else ""
        )


class LSTM(_Fused, nn.LSTM):
    """`torch.nn.LSTM` on the persistent kernel."""


class GRU(_Fused, nn.GRU):
    """`torch.nn.GRU` on the persistent kernel."""


class RNN(_Fused, nn.RNN):
    """`torch.nn.RNN` on the persistent kernel."""


def prefers_torch_layer(rnn: Any) -> bool:
    return bool(rnn.proj_size) and rnn.hidden_size > _MOST_PROJECTED_UNITS


def _states(rnn: Any, hx: Any) -> tuple[Tensor, ...]:
    return () if hx is None else (hx[0], hx[1]) if rnn.mode == "LSTM" else (hx,)


def _takes(rnn: Any, input: Any, hx: Any) -> bool:
    """Otherwise torch's forward runs, which also gives a malformed call torch's own error."""
    packed = isinstance(input, PackedSequence)
    x = input.data if packed else input
    if not (rnn.training and rnn.recurrent_dropout):
        if backend.choose(type(rnn).__name__, x) is reference or prefers_torch_layer(rnn):
            return False
        if not (is_plain_tensor(x) and is_plain_tensor(rnn.weight_hh_l0)):
            return False
    if x.ndim not in ((2,) if packed else (2, 3)) or not x.numel():
        return False
    return all(state.ndim == (3 if packed else x.ndim) for state in _states(rnn, hx))


def _run(rnn: Any, input: Any, hx: Any) -> tuple[Any, Any]:
    rnn._update_flat_weights()
    x, batch_sizes, order, inverse = input if isinstance(input, PackedSequence) else (input, None, None, None)
    unbatched, batch_axis, states = batch_sizes is None and x.ndim == 2, int(not rnn.batch_first), _states(rnn, hx)
    if unbatched:
        x, states = x.unsqueeze(batch_axis), tuple(state.unsqueeze(1) for state in states)
    if states:
        rnn.check_forward_args(x, states if rnn.mode == "LSTM" else states[0], batch_sizes)
    else:
        rnn.check_input(x, batch_sizes)

    x, states = _layers(rnn, x, batch_sizes, _reordered(states, order))
    states = _reordered(states, inverse)
    if unbatched:
        x, states = x.squeeze(batch_axis), tuple(state.squeeze(1) for state in states)
    output = x if batch_sizes is None else PackedSequence(x, batch_sizes, order, inverse)
    return output, states if rnn.mode == "LSTM" else states[0]


def _layers(
    rnn: Any, x: Tensor, batch_sizes: Tensor | None, states: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    count, weights, lasts = 1 + rnn.bidirectional, iter(rnn._flat_weights), []
    present = True, True, rnn.bias, rnn.bias, rnn.proj_size > 0
    for layer in range(rnn.num_layers):
        directions = [RecurrentWeights(*(next(weights) if there else None for there in present)) for _ in range(count)]  # type: ignore[arg-type]
        x, *last = functional.recurrent_layer(
            _CELLS[rnn.mode],
            F.dropout(x, rnn.dropout, rnn.training) if layer and rnn.dropout else x,
            directions,
            *(state[layer * count : (layer + 1) * count] for state in states),
            batch_sizes=batch_sizes,
            batch_first=rnn.batch_first,
            recurrent_dropout_p=rnn.recurrent_dropout if rnn.training else 0.0,
        )
        lasts.append([state for state in last if state is not None])
    return x, tuple(torch.cat(each) for each in zip(*lasts, strict=True))


def _reordered(states: tuple[Tensor, ...], order: Tensor | None) -> tuple[Tensor, ...]:
    return states if order is None else tuple(state.index_select(1, order) for state in states)
