"""Counter-based random numbers, and sampling from discrete distributions."""

import math
from typing import Any

from numpy import float32, float64, int64, uint64

from topicmill.kernels.jit import inline
from topicmill.kernels.simd import (
    LANES,
    add,
    compute_prefix_sums,
    count_at_most,
    count_in_lane,
    extract_lane,
    splat,
    subtract,
)


@inline
def draw_bits(seed: Any, counter: Any) -> Any:
    """Return 64 random bits (SplitMix64). They depend only on the arguments: there is no state."""
    x = uint64(seed) + uint64(counter) * uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


@inline
def draw_uniform32(bits: Any) -> Any:
    """Convert random `bits` to a float32 in [0, 1)."""
    return float32(int64(bits >> uint64(40))) * float32(2.0**-24)


@inline
def draw_uniform64(bits: Any) -> Any:
    """Convert random `bits` to a float64 in [0, 1), to sample among millions of items."""
    return float64(int64(bits >> uint64(11))) * 2.0**-53


@inline
def pick_item(
    cumulative: Any, start: Any, stride: Any, size: Any, lane_totals: Any, target: Any
) -> Any:
    """Return the index of the item whose interval of cumulative weight contains `target`.

    Item i is in lane i % 8, and the intervals are ordered by lane and then by index. `cumulative`
    holds each lane's inclusive prefix sums, in vectors at `start`, `start + stride` and so on. The
    result is less than `size` regardless of rounding errors.
    """
    lane_ends = compute_prefix_sums(lane_totals)
    lane = min(count_at_most(lane_ends, target), LANES - 1)
    residuals = subtract(splat(target), subtract(lane_ends, lane_totals))
    vector_count = (size - 1) >> 3
    end = start + vector_count * stride
    vector_index = count_in_lane(cumulative, start, end, stride, residuals, lane)
    return min(vector_index * LANES + lane, size - 1)


@inline
def get_total_weight(lane_totals: Any) -> Any:
    """Return the sum of `lane_totals`, rounded as in `pick_item`."""
    return extract_lane(compute_prefix_sums(lane_totals), LANES - 1)


@inline
def get_cumulative_weight(lane_totals: Any, item: Any, lane_prefix: Any) -> Any:
    """Return the start of `item`'s interval in `pick_item`, given its offset within its lane."""
    lane_starts = subtract(compute_prefix_sums(lane_totals), lane_totals)
    return extract_lane(lane_starts, item & 7) + lane_prefix


@inline
def reflect_target(target: Any, total: Any) -> Any:
    """Return `(target + total / 2) % total`, which over-relaxes the sampler.

    If `target` is uniform in the interval of a token's current topic, the move preserves the
    distribution, as an independent draw would, but minimizes the probability of keeping the topic.
    """
    half = total * float32(0.5)
    return target + math.copysign(half, half - target)


@inline
def accumulate_weights(weights: Any, carry: Any) -> Any:
    """Return `carry` plus the prefix sums of eight weights, and the carry for the next eight."""
    cumulative = compute_prefix_sums(weights)
    return add(cumulative, carry), add(splat(extract_lane(cumulative, LANES - 1)), carry)
