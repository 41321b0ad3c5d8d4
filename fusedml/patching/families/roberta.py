"""RoBERTa and XLM-RoBERTa."""

from fusedml.patching.families.bert import like_bert
from fusedml.patching.family import Head, Reads

_HEADS = {
    "ForSequenceClassification": Head(Reads.FIRST, "classifier"),
    "ForMultipleChoice": Head(Reads.FIRST, "roberta.pooler"),
}
ROBERTA = like_bert("roberta", "Roberta", **_HEADS)
XLM_ROBERTA = like_bert("xlm_roberta", "XLMRoberta", **_HEADS)
