"""ELECTRA."""

from fusedml.patching.families.bert import like_bert
from fusedml.patching.family import Head, Reads

ELECTRA = like_bert(
    "electra",
    "Electra",
    ForSequenceClassification=Head(Reads.FIRST, "classifier"),
    ForMultipleChoice=Head(Reads.FIRST, "sequence_summary"),
    ForPreTraining=Head(Reads.EACH_UNMASKED),
)
