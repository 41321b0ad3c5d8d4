"""Bad arguments raise before any launch, and the message names them."""

import pytest
import torch

from fusedml import functional as fn
from tests.support.launches import recorded_launches

x, vector, qkv = torch.ones(4, 8), torch.ones(8), torch.ones(4, 3, 2, 8)
q, ids, offsets = qkv[:, 0], torch.arange(4), torch.tensor([0, 4])

CASES = [
    (lambda: fn.layer_norm(x, (7,)), ValueError, "normalized_shape"),
    (lambda: fn.layer_norm(ids, (4,)), TypeError, "input must be a floating-point"),
    (lambda: fn.layer_norm(x, (8,), vector[1:]), ValueError, r"weight must have shape \[8\], not \[7\]"),
    (lambda: fn.add_layer_norm(x, x[1:], vector, vector), ValueError, "residual must have shape"),
    (lambda: fn.add_layer_norm(x, x, vector, vector.to("meta")), ValueError, "bias is on meta"),
    (lambda: fn.add_layer_norm(x, x, vector, vector, dropout_p=1.5), ValueError, "dropout_p"),
    (lambda: fn.add_layer_norm(x, x, vector, vector, dropout_p=torch.nan), ValueError, "dropout_p"),
    (lambda: fn.bias_gelu(x, vector, "fast"), ValueError, "approximate"),
    (lambda: fn.varlen_attention(x, x, x, offsets, 4), ValueError, r"q must be \[tokens, heads, dim\]"),
    (lambda: fn.varlen_attention(q, q.half(), q, offsets, 4), TypeError, "k must be torch.float32"),
    (lambda: fn.varlen_attention(q, q, q, offsets.float(), 4), TypeError, "cu_seqlens must be an int32"),
    (lambda: fn.varlen_attention(q, q, q, offsets + 1, 4), ValueError, "cu_seqlens must start at 0"),
    (lambda: fn.varlen_attention(q, q, q, offsets * 2, 8), ValueError, "before the 4 tokens"),
    (lambda: fn.varlen_attention(q, q, q, offsets, 3), ValueError, "max_seqlen is 3, but a sequence has 4"),
    (lambda: fn.varlen_qkv_attention(qkv[:, :2], offsets, 4), ValueError, "qkv must be"),
    (lambda: fn.varlen_qkv_attention(qkv, offsets, 4, key_counts=ids), ValueError, "key_counts must have"),
    (lambda: fn.scaled_dot_product_attention(q, q[..., 1:], q), ValueError, "key must have shape"),
    (lambda: fn.scaled_dot_product_attention(q, q, q[:, 1:]), ValueError, "value must have shape"),
    (lambda: fn.scaled_dot_product_attention(q, q, q.half()), RuntimeError, "value must be torch.float32"),
    (lambda: fn.scaled_dot_product_attention(q, q[:2], q[:2]), ValueError, "pass enable_gqa=True"),
    (lambda: fn.scaled_dot_product_attention(q, q[:3], q[:3], enable_gqa=True), ValueError, "heads of key"),
    (lambda: fn.scaled_dot_product_attention(q, q, q, x), ValueError, r"attn_mask \[4, 8\] does not broadcast"),
    (lambda: fn.scaled_dot_product_attention(q, q, q, offsets), TypeError, "attn_mask must be bool"),
    (lambda: fn.scaled_dot_product_attention(q, q, q, x.to("meta")), ValueError, "attn_mask is on meta"),
    (lambda: fn.qkv_attention(qkv), ValueError, r"qkv must be \[batch"),
    (lambda: fn.cross_entropy(x, ids[1:]), ValueError, r"target must have shape \[4\]"),
    (lambda: fn.cross_entropy(x, ids + 5), IndexError, "target holds 8"),
    (lambda: fn.cross_entropy(x, ids, vector[1:]), RuntimeError, "weight must have shape"),
    (lambda: fn.embedding_layer_norm([ids + 1], [x], vector, vector), IndexError, r"ids\[0\] holds 4"),
    (lambda: fn.embedding_layer_norm([ids, ids[1:]], [x, x], vector, vector), ValueError, r"ids\[1\] must"),
    (lambda: fn.embedding_layer_norm(ids, x, vector, vector), ValueError, "must be lists"),
    (lambda: fn.embedding_layer_norm([ids], [x], vector, vector, padding_idx=4), ValueError, "padding_idx"),
    (lambda: fn.linear_cross_entropy(x, x, None, ids - 1), IndexError, "target holds -1"),
    (lambda: fn.linear_cross_entropy(x, x.T, None, ids), ValueError, "weight must have shape"),
    (lambda: fn.linear_cross_entropy(x, x, vector, ids), ValueError, "bias must have shape"),
    (lambda: fn.linear_cross_entropy(x, x, None, ids, reduction="max"), ValueError, "reduction"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_refused(call, error, message, launches):
    with recorded_launches(skip=True) as launched, pytest.raises(error, match=message):
        call()
    assert not launched
