"""Every benchmark case. A new feature adds a module here."""

from benchmarks.cases import (
    attention,
    batch_norm,
    bert_step,
    layer_norm,
    loss,
    lstm,
    optimizers,
    patched,
    sequence_models,
    trees,
)

_MODULES = bert_step, patched, attention, layer_norm, loss, batch_norm, lstm, trees, sequence_models, optimizers
CASES = {case.name: case for module in _MODULES for case in module.CASES}
