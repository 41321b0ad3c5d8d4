"""Every benchmark case. A new feature adds a module here."""

from benchmarks.cases import attention, batch_norm, bert_step, layer_norm, loss, lstm, patched

CASES = {
    case.name: case
    for module in (bert_step, patched, attention, layer_norm, loss, batch_norm, lstm)
    for case in module.CASES
}
