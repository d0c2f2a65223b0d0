import csv
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from ocl_ops import OclOpsError, plan_batches

sides = st.one_of(st.integers(1, 512), st.sampled_from([375, 500]))
size_lists = st.lists(st.tuples(sides, sides), max_size=80)


def padding(sizes, batches):
    return 1 - sizes.prod(axis=1).sum() / sum(len(b) * sizes[b].max(axis=0).prod() for b in batches)


@given(size_lists, st.integers(1, 20))
def test_each_sample_comes_once_with_at_most_one_short_batch(sizes, batch_size):
    batches = plan_batches(sizes, batch_size=batch_size)
    assert sorted(chain(*batches)) == list(range(len(sizes)))
    assert all(len(batch) <= batch_size for batch in batches)
    assert sum(len(batch) < batch_size for batch in batches) <= 1


@given(size_lists, st.integers(1, 2**21), st.none() | st.integers(1, 9))
def test_batches_keep_to_the_pixel_budget(sizes, budget, batch_size):
    batches = plan_batches(sizes, max_pixels=budget, batch_size=batch_size)
    assert sorted(chain(*batches)) == list(range(len(sizes)))
    for batch in batches:
        heights, widths = zip(*(sizes[i] for i in batch), strict=True)
        assert len(batch) * max(heights) * max(widths) <= budget or len(batch) == 1
        assert len(batch) <= (batch_size or len(sizes))


def test_several_windows_still_give_whole_batches_that_change_with_the_seed():
    sizes = np.random.default_rng(0).integers(100, 500, (9001, 2))
    first, again, other = (plan_batches(sizes, batch_size=16, seed=seed) for seed in (1, 1, 2))
    assert sorted(chain(*first)) == list(range(9001))
    assert len(first) == 563
    assert first == again
    assert len({frozenset(b) for b in first} & {frozenset(b) for b in other}) < 10


def test_equal_areas_of_another_orientation_stay_apart():
    sizes = np.array([(375, 500), (500, 375)] * 32)
    assert padding(sizes, plan_batches(sizes, batch_size=8)) == 0


def test_padding_on_all_of_voc_2007(shared):
    with (shared / "voc2007" / "trainval_sizes.csv").open() as file:
        sizes = np.array([(int(row["height"]), int(row["width"])) for row in csv.DictReader(file)])
    assert (
        max(padding(sizes, plan_batches(sizes, batch_size=16, seed=s)) for s in range(5)) <= 0.015
    )


def test_serves_as_a_batch_sampler():
    plan = plan_batches([(4, 4)] * 10, batch_size=4)
    assert [batch.tolist() for batch in DataLoader(range(10), batch_sampler=plan)] == plan


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([(1, 1)], {}, "batch_size, max_pixels or both"),
        ([(1, 1)], {"batch_size": 0}, "batch_size must be"),
        ([(0, 5)], {"batch_size": 1}, "above 0"),
        ([(5, 5, 3)], {"batch_size": 1}, r"\(N,2\)"),
    ],
)
def test_bad_arguments(sizes, options, message):
    with pytest.raises(OclOpsError, match=message):
        plan_batches(sizes, **options)


def test_padding_for_multi_scale_training(shared):
    with (shared / "voc2007" / "trainval_sizes.csv").open() as file:
        sizes = np.array([(int(row["height"]), int(row["width"])) for row in csv.DictReader(file)])
    short = np.random.default_rng(0).integers(480, 801, (len(sizes), 1))
    sizes = sizes * short // sizes.min(axis=1, keepdims=True)
    assert padding(sizes, plan_batches(sizes, batch_size=16)) <= 0.055


def test_padding_for_sides_of_every_scale():
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(100), np.log(3000), (5000, 2))).astype(
        int
    )
    assert padding(sizes, plan_batches(sizes, batch_size=16)) <= 0.25
    plans = (plan_batches(sizes, max_pixels=budget) for budget in range(12 * 10**6, 10**8, 10**6))
    assert padding(sizes, next(plan for plan in plans if len(sizes) / len(plan) >= 16)) <= 0.17


@pytest.mark.parametrize(
    "budget", [{"batch_size": 16}, {"batch_size": 4}, {"max_pixels": 8 * 10**6}]
)
@pytest.mark.parametrize("one_aspect", [False, True])
def test_companions_change_between_epochs(budget, one_aspect):
    sizes = np.random.default_rng(0).integers(100, 2000, (2000, 2))
    sizes = sizes[:, [0, 0]] // 2 if one_aspect else sizes // 4 + 80
    first, second = ({*map(frozenset, plan_batches(sizes, seed=s, **budget))} for s in (1, 2))
    assert len(first & second) < 0.1 * len(first)
