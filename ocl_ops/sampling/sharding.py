"""Share an epoch's batches among ranks, and say what is left of it.

An epoch puts its samples in one order, whatever the number of ranks. A batch is a range of that
order, given as [start, stop), and so is whatever remains of an interrupted epoch.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from ocl_ops.arrays import Array
from ocl_ops.errors import SettingError


@dataclass
class Position:
    """`world_size` ranks have each taken `step` batches of `ranges`; None is the whole epoch."""

    epoch: int
    ranges: list[list[int]] | None = None
    world_size: int = 1
    step: int = 0
    remainder: str = "split"


def share_out(edges: Array, position: Position, least: int = 0) -> list[Array]:
    """Each rank's (steps,2) batches, the taken ones included.

    `edges` cut the whole epoch, whose largest batches are halved until there are `least`.
    """
    ranges = np.array([[0, edges[-1]]] if position.ranges is None else position.ranges, np.int64)
    cuts, world = np.union1d(edges, ranges), position.world_size
    remainder = position.remainder
    inside = np.searchsorted(ranges.ravel(), cuts[:-1], side="right") % 2 == 1
    batches = np.stack([cuts[:-1], cuts[1:]], axis=1)[inside]
    count = len(batches)
    if position.ranges is None:
        count = max(count, min(least, int(edges[-1] - edges[-1] % world)))
    if remainder == "drop" and (count >= world or position.ranges is not None):
        count -= count % world
    elif remainder != "uneven":
        count += -count % world
    batches = split_to(batches[:count], count, world)
    return np.array_split(batches, world)


def for_world(
    edges: Array, position: Position, world_size: int, remainder: str, least: int = 0
) -> Position:
    """The same samples still to come, as this many ranks start on them."""
    if (position.world_size, position.remainder) == (world_size, remainder):
        return position
    if position.step == 0:
        return Position(position.epoch, position.ranges, world_size, 0, remainder)
    shares = share_out(edges, position, least)
    ends, uses = np.unique(np.concatenate([s[position.step :] for s in shares]), return_counts=True)
    return Position(
        position.epoch, ends[uses == 1].reshape(-1, 2).tolist(), world_size, 0, remainder
    )


def split_to(batches: Array, count: int, world_size: int) -> Array:
    """Halve the largest of (N,2) batches, again and again, until there are `count`."""
    sizes, lacking = batches[:, 1] - batches[:, 0], count - len(batches)
    if not lacking:
        return batches
    if sizes.sum() < count:
        raise SettingError(
            f"{sizes.sum():,} samples in {len(batches):,} batches cannot give {world_size} ranks "
            "equal numbers of steps. Use fewer ranks or larger batches, or pass remainder='drop' "
            "to leave the last few out, or 'uneven' if the ranks never wait for each other."
        )
    heap = [
        (-int(sizes[i]), int(batches[i, 0])) for i in np.argsort(-sizes, kind="stable")[:lacking]
    ]
    heapq.heapify(heap)
    cuts = np.zeros(lacking, np.int64)
    for number in range(lacking):
        size, start = -heap[0][0], heap[0][1]
        cuts[number] = start + size // 2
        heapq.heapreplace(heap, (-(size // 2), start))
        heapq.heappush(heap, (size // 2 - size, start + size // 2))
    return np.stack([np.sort(np.append(ends, cuts)) for ends in batches.T], axis=1)


def step_totals(shares: list[Array]) -> Array:
    """(steps,) the samples in each step, over all ranks."""
    totals = np.zeros(max(map(len, shares)), np.int64)
    for share in shares:
        totals[: len(share)] += share[:, 1] - share[:, 0]
    return totals
