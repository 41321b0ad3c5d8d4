import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedml.functional import embedding_layer_norm
from tests.support import DEVICE, DTYPES, ON_GPU
from tests.support.accuracy import assert_accurate, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("embedding_forward", "embedding_backward", "chunk_sum", "run_sum")
SIZES = {"words": 13, "positions": 6, "types": 2}


def make_case(shape, width, dtype):
    ids = [torch.randint(size, shape, device=DEVICE) for size in SIZES.values()]
    ids[2].zero_()  # one long run, and a row that nothing looks up
    inputs = {name: randn(size, width, dtype=dtype) for name, size in SIZES.items()}
    return ids, inputs | {"weight": randn(width, dtype=dtype), "bias": randn(width, dtype=dtype)}


def embed(ids, **options):
    return lambda weight, bias, **tables: embedding_layer_norm(ids, list(tables.values()), weight, bias, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "width"), [((3, 50), 24), ((9,), 300)])
def test_accuracy(dtype, shape, width):
    ids, inputs = make_case(shape, width, dtype)
    ids[0][..., 0] = ids[1][..., 0] = 1
    results = assert_accurate(embed(ids, padding_idx=1), inputs, KERNELS)
    assert (results["words"][1] == 0).all()
    assert (results["positions"][1] != 0).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout_uses_one_mask_forward_and_backward(dtype):
    ids, inputs = make_case((40,), 64, dtype)
    torch.manual_seed(1)
    keep = embed(ids, dropout_p=0.25)(**inputs | {"bias": inputs["bias"] + 100}) != 0
    assert keep.float().mean().item() == pytest.approx(0.75, abs=0.03)

    def plain(words, positions, types, weight, bias):
        total = words[ids[0]] + positions[ids[1]] + types[ids[2]]
        return F.layer_norm(total, (64,), weight, bias) * keep / 0.75

    assert_accurate(embed(ids, dropout_p=0.25), inputs, KERNELS, plain)


@given(runs=st.lists(st.sampled_from([0, 1, 2, 63, 64, 65, 130]), min_size=1, max_size=4))
def test_runs_of_any_length_are_summed_exactly(runs):
    from fusedml.kernels.index_sum import index_sum

    keys = torch.arange(len(runs)).repeat_interleave(torch.tensor(runs))
    keys = keys[torch.randperm(len(keys))].to(DEVICE)
    source = torch.randint(-9, 9, (len(keys), 5), device=DEVICE).float()
    out = torch.empty(len(runs), 5, device=DEVICE)
    index_sum(source, keys.int()[None], out)
    assert torch.equal(out, torch.zeros_like(out).index_add_(0, keys, source))


@pytest.mark.skipif(ON_GPU, reason="a device assert would end this process's use of the GPU")
def test_the_kernel_itself_refuses_an_id_outside_its_table():
    from fusedml import kernels

    with pytest.raises(Exception, match="outside its table"):
        kernels.embedding_layer_norm(
            [randn(4, 8)], [torch.tensor([4])], randn(8), randn(8), 1e-5, 0.0, None, torch.float32
        )
