"""Every benchmark case. A new feature adds a module here."""

from benchmarks.cases import attention, bert_step, layer_norm, loss, patched

CASES = {case.name: case for module in (bert_step, patched, attention, layer_norm, loss) for case in module.CASES}
