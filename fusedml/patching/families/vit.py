"""ViT. Images have no padding, so its heads need no entry."""

from fusedml.patching.family import AttentionNames, Family, FeedForwardNames

VIT = Family(
    "vit",
    "ViTLayer",
    None,
    AttentionNames(
        core="attention",
        projections=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        output="attention.o_proj",
        dropout="dropout",
        norm="layernorm_before",
        head_size="head_dim",
        weights_dropout="attention_dropout",
    ),
    FeedForwardNames(
        up="mlp.fc1", activation="mlp.activation_fn", down="mlp.fc2", dropout="dropout", norm="layernorm_after"
    ),
    norm_first=True,
)
