"""BERT, whose layer several other families copy."""

from fusedml.patching.family import AttentionNames, Family, FeedForwardNames, Head, Reads


def _attention(path: str) -> AttentionNames:
    return AttentionNames(
        core=f"{path}.self",
        projections=(f"{path}.self.query", f"{path}.self.key", f"{path}.self.value"),
        output=f"{path}.output.dense",
        dropout=f"{path}.output.dropout",
        norm=f"{path}.output.LayerNorm",
    )


def like_bert(model_type: str, prefix: str, **heads: Head) -> Family:
    heads |= {
        "ForMaskedLM": Head(Reads.MASKED_LM),
        "ForTokenClassification": Head(Reads.EACH),
        "ForQuestionAnswering": Head(Reads.TOGETHER),
    }
    return Family(
        model_type,
        f"{prefix}Layer",
        f"{prefix}Encoder",
        _attention("attention"),
        FeedForwardNames(
            up="intermediate.dense",
            activation="intermediate.intermediate_act_fn",
            down="output.dense",
            dropout="output.dropout",
            norm="output.LayerNorm",
        ),
        cross_attention=_attention("crossattention"),
        heads={prefix + suffix: head for suffix, head in heads.items()},
    )


BERT = like_bert(
    "bert",
    "Bert",
    ForSequenceClassification=Head(Reads.FIRST, "bert.pooler"),
    ForMultipleChoice=Head(Reads.FIRST, "bert.pooler"),
    ForNextSentencePrediction=Head(Reads.FIRST, "bert.pooler"),
    ForPreTraining=Head(Reads.MASKED_LM, "bert.pooler"),
)
