"""DistilBERT."""

from fusedml.patching.family import AttentionNames, Family, FeedForwardNames, Head, Reads

DISTILBERT = Family(
    "distilbert",
    "TransformerBlock",
    "Transformer",
    AttentionNames(
        core="attention",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        dropout=None,
        norm="sa_layer_norm",
    ),
    FeedForwardNames(
        up="ffn.lin1", activation="ffn.activation", down="ffn.lin2", dropout="ffn.dropout", norm="output_layer_norm"
    ),
    heads={
        "DistilBertForSequenceClassification": Head(Reads.FIRST),
        "DistilBertForMultipleChoice": Head(Reads.FIRST),
        "DistilBertForMaskedLM": Head(Reads.MASKED_LM),
        "DistilBertForTokenClassification": Head(Reads.EACH),
        "DistilBertForQuestionAnswering": Head(Reads.TOGETHER),
    },
)
