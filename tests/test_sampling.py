"""Samplers, several stores and the shuffle, on stores of tiny images."""

import json
import logging
import pickle
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import assert_same, photo, write_store
from hypothesis import given
from hypothesis import strategies as st

from ocl_ops import Kind, Stream, augment, sampling
from ocl_ops.errors import SettingError
from ocl_ops.render.device import to_tensors
from ocl_ops.sampling.samplers import draw_counts
from ocl_ops.sampling.sharding import Position
from ocl_ops.sampling.windows import RowGroups, Windows
from ocl_ops.stream.ranks import Ranks
from ocl_ops.stream.rendering import PlanRenderer

CROP = augment.RandomCrop(4)


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def scenes(path, classes, names, prefix="", **more):
    rows = [
        {
            "__key__": f"{prefix}{n}",
            "image": photo(12 + n % 9, 30 - n % 7, n),
            "instance_category": np.array(own, np.int64),
            **{name: values[n] for name, values in more.items()},
        }
        for n, own in enumerate(classes)
    ]
    kind = Kind(per_instance=True, fill=-1, class_names=dict(enumerate(names)))
    return write_store(rows, path, kinds={"instance_category": kind}, parts=4)


def labelled(path, labels, sizes, parts=1):
    rows = [
        {"__key__": str(n), "image": np.zeros((*size, 3), np.uint8), "label": int(label)}
        for n, (label, size) in enumerate(zip(labels, sizes, strict=True))
    ]
    return write_store(rows, path, parts=parts)


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """The first has no object, and the second the one yak."""
    classes = [[], [0, 2, 2], *[[0]] * 30, *[[1, 1]] * 8]
    weights = [float(n < 10) for n in range(40)]
    return scenes(tmp_path_factory.mktemp("pets"), classes, ["cat", "dog", "yak"], weight=weights)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    return scenes(tmp_path_factory.mktemp("farm"), [[0], [1]] * 10, ["hen", "dog"], "f")


def counts_by_epoch(source, epochs, **options):
    stream = Stream(source, batch_size=64, fields=[], **options)
    return [Counter(keys(stream)) for _ in range(epochs)]


def test_repeats_keep_their_key_and_draw_apart(pets):
    batches = list(Stream(pets, batch_size=16, sampler=sampling.Repeat(6), augment=CROP))
    assert Counter(keys(batches)) == {str(n): 6 for n in range(40)}
    crops = {image.numpy().tobytes() for batch in batches for image in batch["image"]}
    assert len(crops) > 0.9 * 240


def test_repeat_factors_follow_lvis_and_are_rounded_anew(pets):
    epochs = counts_by_epoch(pets, 100, sampler=sampling.RepeatFactor(0.25))
    mean = {key: np.mean([epoch[key] for epoch in epochs]) for key in epochs[0]}
    assert mean["0"] == mean["2"] == 1
    assert mean["1"] == pytest.approx(10**0.5, abs=0.12)
    assert np.mean([mean[str(n)] for n in range(32, 40)]) == pytest.approx(1.25**0.5, abs=0.03)
    assert len({epoch.total() for epoch in epochs}) == 1


@pytest.mark.parametrize(
    "weights", ["weight", np.arange(40) < 10, {str(n): 3 * (n < 10) for n in range(40)}]
)
def test_weights_by_field_position_or_key(pets, weights):
    [epoch] = counts_by_epoch(pets, 1, sampler=sampling.Weighted(weights))
    assert epoch == {str(n): 4 for n in range(10)}


def test_class_weights_balance_or_are_obeyed(tmp_path, pets):
    store = labelled(tmp_path, [0] * 50 + [1] * 10, [(2, 2)] * 60)
    [epoch] = counts_by_epoch(store, 1, sampler=sampling.ClassWeighted())
    assert sum(epoch[str(n)] for n in range(50, 60)) == 30 == epoch.total() / 2
    sampler = sampling.ClassWeighted({"cat": 0, "dog": 2, 2: 3})
    [epoch] = counts_by_epoch(pets, 1, sampler=sampler, samples_per_epoch=20)
    assert epoch == {"0": 1, "1": 3} | {str(n): 2 for n in range(32, 40)}


def test_a_fixed_number_of_samples_changes_its_members(pets):
    epochs = counts_by_epoch(pets, 30, samples_per_epoch=12)
    assert {(len(epoch), epoch.total()) for epoch in epochs} == {(12, 12)}
    assert len(sum(epochs, Counter())) == 40


def test_mixed_stores_have_exact_shares_joined_classes_and_absent_fields(pets, farm):
    stream = Stream([pets, farm], batch_size=7, sampler=sampling.Mix([0.3, 0.7]))
    assert stream.class_names == {0: "cat", 1: "dog", 2: "yak", 3: "hen"}
    for _ in range(2):
        batches = list(stream)
        assert Counter(key[0] == "f" for key in keys(batches)) == {True: 42, False: 18}
    for batch in batches:
        for b, key in enumerate(batch["__key__"]):
            assert batch["weight_present"][b] == (key[0] != "f")
            if key[0] == "f":
                name = stream.class_names[int(batch["instance_category"][b, 0])]
                assert name == ["hen", "dog"][int(key[1:]) % 2]


def test_twins_draw_apart_in_one_store_or_two(tmp_path, pets):
    rows = [{"__key__": str(n % 20), "image": photo(40, 40)} for n in range(40)]
    for source in (write_store(rows, tmp_path, parts=8), [pets, pets]):
        batches = Stream(source, batch_size=4, augment=CROP, window_bytes=20_000)
        crops = [image.numpy().tobytes() for batch in batches for image in batch["image"]]
        assert len(set(crops)) > 0.9 * len(crops)


@dataclass
class OnlyEven(sampling.Sampler):
    def counts(self, labels, epoch):
        return [int(key.strip("f")) % 2 == 0 for key in labels.column("__key__").to_pylist()]


@pytest.mark.parametrize(
    "sampler",
    [sampling.Repeat(2), sampling.RepeatFactor(0.5), sampling.Mix([1, 3]), OnlyEven()],
    ids=repr,
)
@pytest.mark.parametrize("budget", [{"batch_size": 5}, {"max_pixels": 400}])
def test_every_sampler_resumes_on_other_ranks_in_equal_steps(pets, farm, sampler, budget):
    steps = [CROP, augment.RandomShortestSize([6, 8, 10])]
    options = budget | {"sampler": sampler, "augment": steps, "window_bytes": 30_000}

    def seen(batches):
        return Counter(
            (key, batch["image"][b, :, :h, :w].numpy().tobytes())
            for batch in batches
            for b, (key, (h, w)) in enumerate(zip(keys([batch]), batch["image_size"], strict=True))
        )

    first = [Stream([pets, farm], rank=r, world_size=3, **options) for r in range(3)]
    batches = [batch for stream in first for batch in islice(stream, 1)]
    rests = []
    for rank in range(2):
        stream = Stream([pets, farm], rank=rank, world_size=2, **options)
        stream.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
        rests.append(list(stream))
    assert len(rests[0]) == len(rests[1])
    assert seen(batches + rests[0] + rests[1]) == seen(Stream([pets, farm], **options))


def test_a_state_tells_long_weights_apart(pets):
    state = Stream(pets, batch_size=4, sampler=sampling.Weighted(np.ones(40))).state_dict()
    other = Stream(pets, batch_size=4, sampler=sampling.Weighted(np.arange(40) != 20))
    with pytest.raises(SettingError, match="sampler was"):
        other.load_state_dict(state)


def test_a_subset_streams_its_own_rows(pets):
    subset = pets.select([str(n) for n in range(1, 40, 3)])
    [epoch] = counts_by_epoch(subset, 1, sampler=sampling.Repeat(2), window_bytes=5000)
    assert epoch == {str(n): 2 for n in range(1, 40, 3)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sampling.Weighted([1, 2]), "one for each of 40 samples"),
        (lambda: sampling.Weighted([np.nan] * 40), "finite"),
        (lambda: sampling.Weighted([0] * 40), "all 0"),
        (lambda: sampling.Weighted({"0": 1}), "none for the sample '1'"),
        (lambda: sampling.Weighted("mass"), "needs 'mass'"),
        (lambda: sampling.ClassWeighted({"cow": 2}), "no class 'cow'.*cat"),
        (lambda: sampling.Mix([1, 1]), "2 shares for 1 stores"),
        (lambda: sampling.RepeatFactor(0), "threshold"),
        (lambda: range(4), "sampling.Weighted"),
    ],
)
def test_a_sampler_that_does_not_fit_fails_at_once(pets, make, message):
    with pytest.raises(SettingError, match=message):
        Stream(pets, batch_size=4, sampler=make())


@pytest.mark.slow
def test_twenty_million_weights():
    weights = np.ones(20_000_000, np.float32)
    weights[-1] = 1001
    labels = sampling.Labels([len(weights)], {}, None)
    counts = draw_counts(sampling.Weighted(weights), labels, 1_000_000, 0, 0, anew=True)
    assert (counts.sum(), counts[:-1].max()) == (1_000_000, 1)
    assert counts[-1] in (50, 51)


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1, max_size=9),
    st.integers(1, 5),
    st.integers(1, 40),
    st.sampled_from([None, (0, 1)]),
    st.booleans(),
)
def test_windows_hold_each_copy_once(counts, batch_size, window_bytes, seed, by_class):
    counts[0][0] += 1
    rows, flat = np.array(list(map(len, counts))), np.concatenate(counts)
    windows = Windows(RowGroups(rows, rows, by_class), flat, batch_size, window_bytes, seed)
    refs = [windows[number] for number in range(len(windows))]
    assert all(len(each.rows) % batch_size == 0 for each in refs[:-1])
    assert sorted(pair for each in refs for pair in zip(*each, strict=True)) == [
        (row, repeat) for row, count in enumerate(flat) for repeat in range(count)
    ]


@pytest.mark.parametrize(("groups", "row_bytes"), [(100, 100), (1000, 100), (400, 110_000)])
def test_windows_of_sorted_rows_mix_the_classes(groups, row_bytes):
    rows = np.full(groups, 128)
    windows = Windows(RowGroups(rows, rows * row_bytes, True), None, 256, 192 << 20, (0, 0))
    classes = [windows[n].rows[:256] * 100 // rows.sum() for n in range(len(windows))]
    assert np.mean([len(set(each)) for each in classes]) >= 87


def test_a_store_sorted_by_class_is_noticed_and_mixed(tmp_path):
    store = labelled(tmp_path, np.arange(3000) // 30, [(2, 2)] * 3000, parts=100)
    stream = Stream(store, batch_size=256, window_bytes=40_000, fields=["label"], drop_last=True)
    assert np.mean([len(batch["label"].unique()) for batch in islice(stream, 4)]) >= 85


@pytest.mark.parametrize(("bucket", "warnings", "classes"), [(True, 1, 1), (False, 0, 2)])
def test_shapes_that_give_the_class_away_are_reported_once(
    tmp_path, caplog, bucket, warnings, classes
):
    store = labelled(tmp_path, [0, 1] * 48, [(2, 4), (4, 2)] * 48)
    stream = Stream(store, batch_size=16, bucket=bucket)
    with caplog.at_level(logging.WARNING):
        assert {len(b["label"].unique()) for _ in range(2) for b in stream} == {classes}
    assert caplog.text.count("bucket=False") == warnings


def test_without_buckets_or_shuffle_the_order_is_the_stored_one(pets, caplog):
    stream = Stream(pets, max_pixels=3000, bucket=False, shuffle=False, window_bytes=20_000)
    batches = list(stream)
    assert keys(batches) == [str(n) for n in range(40)]
    assert 2000 < max(batch["image"][:, 0].numel() for batch in batches) <= 3000
    assert_same(list(stream), batches)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("options", [{}, {"window_bytes": 300}, {"shapes": [(9, 9)]}])
def test_drop_last_gives_full_batches_and_drops_other_samples_each_epoch(tmp_path, world, options):
    store = labelled(tmp_path, range(33), [(2, 2)] * 32 + [(9, 9)], parts=3)
    options |= {"batch_size": 8, "drop_last": True, "world_size": world, "fields": []}
    streams = [Stream(store, rank=rank, **options) for rank in range(world)]
    epochs = [[batch for stream in streams for batch in stream] for _ in range(6)]
    assert {len(keys([batch])) for epoch in epochs for batch in epoch} == {8}
    assert {len(set(keys(epoch))) for epoch in epochs} == {33 // (8 * world) * 8 * world}
    assert len({key for epoch in epochs for key in keys(epoch)}) == 33


def test_drop_last_is_refused_where_no_batch_is_full(pets):
    with pytest.raises(SettingError, match="0 full batches"):
        len(Stream(pets, batch_size=41, drop_last=True))
    with pytest.raises(SettingError, match="no one full size"):
        Stream(pets, max_pixels=900, drop_last=True)


def test_stores_of_other_formats_and_types_share_a_batch(tmp_path):
    def written(name, top, dtype, **options):
        maps = {"class_map": np.full((80, 80, 1), top, dtype), "depth": dtype(top)}
        rows = [{"__key__": f"{name}{n}", "image": photo(80, 80, n), **maps} for n in range(3)]
        return write_store(rows, tmp_path / name, **options)

    stores = [written("a", 7, np.uint8), written("b", 300, np.uint16, format="arrow")]
    [batch] = Stream(stores, batch_size=6, augment=augment.CenterCrop((78, 80)))
    for b, key in enumerate(batch["__key__"]):
        assert_same(batch["image"][b].permute(1, 2, 0).numpy(), photo(80, 80, int(key[1]))[1:-1])
        expected = {"a": 7, "b": 300}[key[0]]
        assert {*batch["class_map"][b].flatten().tolist(), batch["depth"][b].item()} == {expected}


def test_epochs_keep_their_length_when_the_steps_change(pets):
    steps = [augment.Resize(8), augment.During([augment.Resize(16)], epochs=range(20, 40))]
    stream = Stream(pets, max_pixels=3000, augment=steps)
    lengths = set()
    for epoch in (0, 25, 50):
        stream.set_epoch(epoch)
        lengths.add(len(batches := list(stream)))
        assert sorted(map(int, keys(batches))) == list(range(40))
    assert lengths == {len(stream)}


def test_a_pickled_plan_renders_the_same_batch_and_holds_only_its_own_samples(pets, farm):
    stream = Stream([pets, farm], batch_size=2, augment=CROP, sampler=sampling.Repeat(2))
    epochs = stream.epochs
    plans = list(epochs.plans(0, epochs.tasks(Position(0), Ranks(0, 1)), 1))
    renderer = pickle.loads(pickle.dumps(PlanRenderer(epochs.settings)))
    for plan, batch in zip(plans, stream, strict=True):
        data = pickle.dumps(plan)
        assert len(data) < 10_000
        rendered = renderer(pickle.loads(data), "none").lay_out().finish()
        assert_same(to_tensors(rendered, torch.device("cpu")), dict(batch))


@pytest.mark.parametrize("sampler", [sampling.Repeat(6), sampling.ClassWeighted()], ids=repr)
def test_a_batch_of_like_shapes_is_not_filled_with_one_samples_copies(tmp_path, sampler):
    sizes = np.random.default_rng(0).integers(2, 40, (300, 2))
    store = labelled(tmp_path, np.arange(300) < 30, sizes)
    stream = Stream(store, batch_size=8, sampler=sampler, samples_per_epoch=1800, fields=[])
    assert np.mean([len(set(batch["__key__"])) for batch in stream]) > 6
