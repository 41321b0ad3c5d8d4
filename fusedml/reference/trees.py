"""Growing and applying decision trees. `fusedml.kernels.trees` gives the layouts and the rules."""

import functools

import torch
from torch import Tensor

# Work on about this many values at a time stays in a CPU's cache.
_AT_ONCE = 2**18


def bin_values(x: Tensor, cuts: Tensor, missing_bin: int) -> Tensor:
    bins, counts = x.new_empty(x.shape, dtype=torch.uint8), (~cuts.isnan()).sum(1, keepdim=True)
    cuts, step = cuts.nan_to_num(torch.inf), max(_AT_ONCE // x.shape[1], 1)
    for values, out in zip(x.split(step), bins.split(step), strict=True):
        values = values.T.contiguous()
        reached = torch.searchsorted(cuts, values, right=True).minimum(counts)
        out.copy_(reached.masked_fill_(values.isnan(), missing_bin).T)
    return bins


def _rows_and_nodes(order: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    starts, ends = spans.long().unbind(1)
    sizes = ends - starts
    node = torch.repeat_interleave(sizes)
    places = torch.arange(len(node), device=order.device) + (starts - sizes.cumsum(0) + sizes).index_select(0, node)
    return order.index_select(0, places), node


def histograms(
    bins: Tensor,
    spans: Tensor,
    bin_count: int,
    pairs: Tensor,
    order: Tensor,
    parent_histograms: Tensor | None,
    parents: Tensor | None,
    built: Tensor | None,
) -> Tensor:
    if parent_histograms is None or parents is None or built is None:
        return _summed(bins, spans, bin_count, pairs, order)
    own, derived = built.nonzero()[:, 0], (~built).nonzero()[:, 0]
    result = parent_histograms.new_empty(len(spans), *parent_histograms.shape[1:])
    result.index_copy_(0, own, _summed(bins, spans[own], bin_count, pairs, order))
    rest = parent_histograms.index_select(0, parents[derived]).sub_(result.index_select(0, derived ^ 1))
    return result.index_copy_(0, derived, rest)


def _summed(bins: Tensor, spans: Tensor, bin_count: int, pairs: Tensor, order: Tensor) -> Tensor:
    features, step = bins.shape[1], max(_AT_ONCE // bins.shape[1], 1024)

    def exact_sums(rows: Tensor, nodes: Tensor) -> Tensor:
        # A pair as one complex number takes one scatter.
        sums = bins.new_zeros((features, len(spans) * bin_count), dtype=torch.complex128)
        for some_rows, some_nodes in zip(rows.split(step), nodes.split(step), strict=True):
            places = bins.index_select(0, some_rows).T.contiguous() + some_nodes * bin_count
            values = torch.view_as_complex(pairs.index_select(0, some_rows).double())
            sums.scatter_add_(1, places, values.expand(features, -1))
        by_node = torch.view_as_real(sums).unflatten(1, (len(spans), bin_count)).transpose(0, 1)
        return by_node.to(torch.int64, memory_format=torch.contiguous_format)

    # Sums of up to 2**23 such integers are exact in float64.
    parts = (each.split(2**23) for each in _rows_and_nodes(order, spans))
    return functools.reduce(Tensor.add_, map(exact_sums, *parts))


def best_splits(
    histograms: Tensor,
    units: Tensor,
    cut_counts: Tensor,
    categorical: Tensor | None,
    allowed: Tensor | None,
    reg_lambda: float,
    reg_alpha: float,
    gamma: float,
    min_child_weight: float,
) -> list[Tensor]:
    step, penalties = max(_AT_ONCE // histograms[:1].numel(), 1), (reg_lambda, reg_alpha, gamma, min_child_weight)
    found = [
        _best_splits(histograms[at : at + step], units, cut_counts, categorical, _part(allowed, at, step), penalties)
        for at in range(0, len(histograms), step)
    ]
    return [torch.cat(field) for field in zip(*found, strict=True)]


def _part(tensor: Tensor | None, first: int, count: int) -> Tensor | None:
    return None if tensor is None else tensor[first : first + count]


def _best_splits(
    histograms: Tensor,
    units: Tensor,
    cut_counts: Tensor,
    categorical: Tensor | None,
    allowed: Tensor | None,
    penalties: tuple[float, ...],
) -> list[Tensor]:
    (nodes, features, bin_count, _), device = histograms.shape, histograms.device
    sums, node = histograms.permute(3, 0, 1, 2), torch.arange(nodes, device=device)
    present, missing, place = sums[..., :-1].contiguous(), sums[..., -1:], torch.arange(bin_count - 1, device=device)
    bins = place.expand(nodes, features, -1)
    if categorical is not None:
        gradients, hessians = present[:, :, categorical].double()
        bins = bins.clone()
        bins[:, categorical] = torch.where(hessians > 0, gradients / hessians, torch.inf).float().argsort(stable=True)
        present = present.gather(3, bins.expand(2, -1, -1, -1))
    below = present.cumsum(3)
    total = below[..., -1:] + missing
    possible = place < cut_counts[:, None] if allowed is None else (place < cut_counts[:, None]) & allowed[..., None]

    # Both maxima are the first of their equals.
    gains, thresholds = _gains(below, total, possible, units, penalties).max(2)
    missing_left = torch.zeros_like(gains, dtype=torch.bool)
    if missing.any():
        other_gains, from_end = _gains(below + missing, total, possible, units, penalties).flip(2).max(2)
        missing_left = other_gains > gains
        gains, thresholds = gains.maximum(other_gains), torch.where(missing_left, bin_count - 2 - from_end, thresholds)
    gain, feature = gains.max(1)

    whole, threshold, with_missing = total[:, node, feature, 0], thresholds[node, feature], missing_left[node, feature]
    splits = gain > -torch.inf
    left = torch.where(splits, below[:, node, feature, threshold] + with_missing * missing[:, node, feature, 0], whole)
    threshold, with_missing = torch.where(splits, threshold, bin_count - 1), with_missing | ~splits
    goes_left = with_missing[:, None].repeat(1, bin_count).scatter_(1, bins[node, feature], place <= threshold[:, None])
    choice = torch.stack([torch.where(splits, feature, -1), threshold, with_missing], dim=1).int()
    return [gain, choice, torch.stack([left.T, (whole - left).T], dim=1), goes_left]


def _gains(left: Tensor, total: Tensor, possible: Tensor, units: Tensor, penalties: tuple[float, ...]) -> Tensor:
    (reg_lambda, reg_alpha, gamma, min_child_weight), right = penalties, total - left
    gradient_unit, hessian_unit = units.tolist()

    def score(sums: Tensor) -> Tensor:
        gradient, hessian = sums.double()
        gradient.mul_(gradient_unit)
        if reg_alpha:
            gradient.abs_().sub_(reg_alpha).clamp_(min=0)
        return gradient.square_().div_(hessian.mul_(hessian_unit).add_(reg_lambda))

    gain, lightest = score(left).add_(score(right)).sub_(score(total)), max(min_child_weight / hessian_unit, 1)
    return torch.where((gain >= gamma) & possible & (left[1].minimum(right[1]).double() >= lightest), gain, -torch.inf)


def partition(
    order: Tensor,
    capacity: int,
    bins: Tensor,
    spans: Tensor,
    choice: Tensor,
    goes_left: Tensor,
    leaves: Tensor,
    first_leaf: int,
) -> list[Tensor]:
    (rows, node), feature = _rows_and_nodes(order, spans), choice[:, 0].long()
    bin = bins.take(rows.long() * bins.shape[1] + feature.clamp(min=0).index_select(0, node))
    child = 2 * node + ~goes_left.take(node * goes_left.shape[1] + bin)
    parents = (feature >= 0).nonzero()[: capacity // 2, 0]
    if len(parents) < len(spans):
        leaves[rows] = (first_leaf + child).int()  # those that go on are written again later

    # All the left children's rows and then all the right's: spans need not ascend here, and this needs no sort.
    sizes = torch.bincount(child, minlength=2 * len(spans)).view(-1, 2).T.flatten()
    new_order = rows[:0] if not capacity else torch.cat([rows[child & 1 == 0], rows[child & 1 == 1]])
    ends = sizes.cumsum(0)
    children = torch.stack([ends - sizes, ends], dim=1).view(2, -1, 2).transpose(0, 1)[parents]
    left_is_smaller = children[:, 0].diff() <= children[:, 1].diff()
    spare = capacity - 2 * len(parents)
    return [
        new_order,
        torch.cat([children.flatten(0, 1), ends.new_zeros((spare, 2))]).int(),
        torch.cat([parents.repeat_interleave(2), parents.new_zeros(spare)]).int(),
        torch.cat([torch.cat([left_is_smaller, ~left_is_smaller], dim=1).flatten(), goes_left.new_ones(spare)]),
    ]


def forest_sums(
    x: Tensor, roots: Tensor, depths: Tensor, links: Tensor, values: Tensor, sets: Tensor | None, base: float
) -> Tensor:
    tests, children, depth = links[:, 0], links[:, 1:].flatten().long(), int(depths.max())
    features, missing_right, sums = (tests >> 2).long(), tests & 1 == 0, []
    for some in x.split(max(_AT_ONCE // roots.numel(), 1)):
        node, has_missing = roots.flatten().long().expand(len(some), -1), bool(some.isnan().any())
        for _ in range(depth):
            value = some.gather(1, _look_up(features, node))
            right = value >= _look_up(values, node)
            if sets is not None:
                known = (value >= 0) & (value < 256)
                category = torch.where(known, value, 0).int()
                member = _look_up(sets.flatten(), 8 * node + (category >> 5)) >> (category & 31) & 1 != 0
                right = torch.where(_look_up(tests, node) & 2 != 0, member & known, right)
            if has_missing:
                right = torch.where(value.isnan(), _look_up(missing_right, node), right)
            node = _look_up(children, right.add(node, alpha=2))
        sums.append(_added_in_order(base, _look_up(values, node).view(len(some), *roots.shape)))
    return torch.cat(sums)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.expand(len(indices), -1).gather(1, indices)  # which, unlike index_select, uses every thread


def _added_in_order(base: float, leaves: Tensor) -> Tensor:
    total = leaves.new_full((*leaves.shape[:2], 1), base)
    if leaves.is_cpu:  # where a scatter goes in order
        return total.scatter_add_(2, leaves.new_zeros((), dtype=torch.int64).expand_as(leaves), leaves)[..., 0]
    return functools.reduce(Tensor.add_, leaves.unbind(2), total[..., 0])
