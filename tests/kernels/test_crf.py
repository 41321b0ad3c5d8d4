"""The CRF, beside enumerating every path."""

from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedml
from fusedml import modules
from fusedml.functional import crf_decode, crf_log_likelihood
from tests.support import DEVICE, DTYPES, ON_GPU
from tests.support.accuracy import assert_accurate, output_and_gradients, randn

pytestmark = pytest.mark.usefixtures("launches")


def scores_for(batch, length, tags, dtype=torch.float32):
    shapes = {"emissions": (batch, length, tags), "transitions": (tags, tags), "start": (tags,), "end": (tags,)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}


def every_path(emissions, transitions, start, end):
    """Of one sequence, by its tags."""
    return {
        path: start[path[0]]
        + sum(emissions[time, tag] for time, tag in enumerate(path))
        + sum(transitions[pair] for pair in pairwise(path))
        + end[path[-1]]
        for path in product(range(len(start)), repeat=len(emissions))
    }


def check_by_enumeration(scores, tags, mask):
    def enumerated(emissions, **rest):
        likelihoods = []
        for own, given_tags, counted in zip(emissions, tags, mask, strict=True):
            paths = every_path(own[counted], **rest) if counted.any() else {(): 0 * rest["start"][-1]}
            likelihoods.append(
                paths[tuple(given_tags[counted].tolist())] - torch.stack(list(paths.values())).logsumexp(0)
            )
        return torch.stack(likelihoods) + 0 * sum(
            each.nan_to_num(0, 0, 0).sum() for each in (emissions, *rest.values())
        )

    expected, grad = output_and_gradients(enumerated, scores)
    for backend in ("triton", "reference"):
        with fusedml.use_backend(backend):
            ours, _ = output_and_gradients(
                lambda **given: crf_log_likelihood(**given, tags=tags, mask=mask), scores, grad
            )
            best = crf_decode(**scores, mask=mask)
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
        assert (best[~mask] == -1).all()
        for index in mask.any(1).nonzero()[:, 0]:
            paths = every_path(**scores | {"emissions": scores["emissions"][index, mask[index]]})
            assert tuple(best[index, mask[index]].tolist()) == max(paths, key=paths.get)


@given(rows=st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=3), tags=st.integers(1, 3))
def test_likelihood_gradients_and_best_path_under_any_mask(rows, tags):
    mask = torch.tensor([*rows, [True] * 4], device=DEVICE)
    scores, given_tags = scores_for(len(mask), 4, tags), torch.randint(tags, mask.shape, device=DEVICE)
    scores["emissions"][~mask] = torch.nan
    check_by_enumeration(scores, given_tags.masked_fill(~mask, -100), mask)


def test_steps_that_are_ruled_out():
    scores = scores_for(1, 4, 3)
    scores["transitions"][:, 0] = scores["transitions"][1, 2] = scores["start"][1] = -torch.inf
    tags = torch.tensor([[0, 2, 1, 1]], device=DEVICE)
    check_by_enumeration(scores, tags, tags >= 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "count"), [(60, 13), (3, 70)])
def test_accuracy(dtype, length, count):
    tags, scores = torch.randint(count, (2, length), device=DEVICE), scores_for(2, length, count, dtype)
    assert_accurate(lambda **given: crf_log_likelihood(**given, tags=tags), scores, ["crf_forward", "crf_backward"])
    ours = crf_decode(**scores)
    with fusedml.use_backend("reference"):
        torch.testing.assert_close(
            crf_log_likelihood(**scores, tags=ours), crf_log_likelihood(**scores, tags=crf_decode(**scores))
        )


def test_the_module_s_layouts_and_reductions():
    crf, emissions = modules.CRF(3, device=DEVICE), randn(4, 2, 3)
    tags, mask = torch.randint(3, (4, 2), device=DEVICE), torch.tensor([[1, 1], [1, 1], [1, 0], [1, 0]], device=DEVICE)
    each, best = crf(emissions, tags, mask, "none"), crf.decode(emissions, mask)
    assert list(map(len, best)) == [4, 2]
    for reduction, divisor in (("sum", 1), ("mean", 2), ("token_mean", 6)):
        torch.testing.assert_close(crf(emissions, tags, mask, reduction), each.sum() / divisor)
    crf.batch_first = True
    torch.testing.assert_close(crf(emissions.transpose(0, 1), tags.T, mask.T), each.sum())
    assert crf.decode(emissions.transpose(0, 1), mask.T) == best


@pytest.mark.skipif(ON_GPU, reason="a device assert would end this process's use of the GPU")
def test_a_tag_outside_the_tags_is_refused():
    with pytest.raises(IndexError, match="tags holds 3"):
        crf_log_likelihood(**scores_for(1, 2, 3), tags=torch.tensor([[0, 3]]))


def test_the_reference_keeps_its_precision_on_a_long_sequence():
    scores, tags = scores_for(1, 2000, 5), torch.randint(5, (1, 2000), device=DEVICE)
    scores["emissions"] = scores["emissions"] + 20 * torch.nn.functional.one_hot(tags)
    with fusedml.use_backend("reference"):
        exact = crf_log_likelihood(**{name: each.double() for name, each in scores.items()}, tags=tags)
        assert crf_log_likelihood(**scores, tags=tags).item() == pytest.approx(exact.item(), abs=1e-3)
