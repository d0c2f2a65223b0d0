"""The promises of training: each sample once, equal steps, and exact resuming."""

import json
import os
import pickle
import shutil
import signal
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from helpers import assert_same, photo, write_files, write_store
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ocl_ops
from ocl_ops import Stream, augment
from ocl_ops.errors import SettingError, SourceError
from ocl_ops.sampling.sharding import Position, for_world, share_out
from ocl_ops.store.store import Store
from ocl_ops.stream import ranks, tables

COUNT = 70
KEYS = [f"{n:02}" for n in range(COUNT)]
STEPS = [augment.RandomShortestSize([8, 12, 16]), augment.RandomFlip(), augment.ColorJitter(0.3)]
BUDGETS = st.fixed_dictionaries(
    {"window_bytes": st.sampled_from([20_000, 60_000, 10**9]), "shuffle": st.booleans()},
    optional={"batch_size": st.integers(3, 9), "max_pixels": st.integers(1500, 4000)},
).filter(lambda options: len(options) > 2)


def rows():
    sides = np.random.default_rng(0).integers(10, 40, (COUNT, 2)).tolist()
    return [
        {"__key__": key, "image": photo(*size, int(key)), "label": int(key)}
        for key, size in zip(KEYS, sides, strict=True)
    ]


@pytest.fixture(scope="module")
def dataset(cluster):
    return ocl_ops.apply(ray.data.from_items(rows(), override_num_blocks=10), []).materialize()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_store(rows(), tmp_path_factory.mktemp("tiny"), parts=10)


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def pictures(batches):
    return {
        key: batch["image"][b, :, :h, :w].numpy()
        for batch in batches
        for b, (key, (h, w)) in enumerate(zip(batch["__key__"], batch["image_size"], strict=True))
    }


def team(source, world, state=None, **options):
    streams = [Stream(source, rank=r, world_size=world, threads=1, **options) for r in range(world)]
    for stream in streams if state else ():
        stream.load_state_dict(json.loads(json.dumps(state)))
    return streams


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=60),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6)), min_size=1, max_size=5),
)
def test_any_batches_on_any_succession_of_ranks_come_once_in_equal_steps(sizes, legs):
    edges, position, seen = np.cumsum([0, *sizes]), Position(0), []
    for number, (world, steps) in enumerate(legs):
        position = for_world(edges, position, world, "split")
        try:
            shares = share_out(edges, position)
        except SettingError:  # Right only if no cutting of what is left gives equal steps.
            left = np.setdiff1d(np.arange(edges[-1]), seen)
            pieces = np.count_nonzero(np.isin(left, edges) | ~np.isin(left - 1, left))
            assert -(-pieces // world) * world > len(left)
            return
        assert len({len(share) for share in shares}) == 1
        stop = len(shares[0]) if number == len(legs) - 1 else position.step + steps
        for start, end in np.concatenate([share[position.step : stop] for share in shares]):
            assert start < end <= edges[np.searchsorted(edges, start, side="right")]
            seen += range(start, end)
        position.step = min(stop, len(shares[0]))
    assert sorted(seen) == list(range(edges[-1]))


@settings(max_examples=12)
@given(BUDGETS, st.integers(1, 5))
def test_ranks_share_an_epoch_evenly_and_within_the_budget(tiny, options, world):
    streams = team(tiny, world, augment=STEPS, pad_to_multiple=4, **options)
    lengths = [len(stream) for stream in streams]
    epochs = [list(stream) for stream in streams]
    assert lengths == [len(batches) for batches in epochs] == [lengths[0]] * world
    assert sorted(key for batches in epochs for key in keys(batches)) == KEYS
    for step in zip(*epochs, strict=True):
        # Averaging the ranks' weighted mean losses, as DDP does, gives the mean over all samples.
        weighted = [batch["label"].double().mean() * batch["loss_weight"] for batch in step]
        assert np.mean(weighted) == pytest.approx(np.mean(list(map(int, keys(step)))))
        for batch in step:
            count, _, height, width = batch["image"].shape
            assert batch["global_batch_size"] == len(keys(step))
            assert count <= options.get("batch_size", COUNT)
            assert count * height * width <= options.get("max_pixels", np.inf) or count == 1


@settings(max_examples=10)
@given(BUDGETS, st.integers(1, 3), st.integers(0, 8))
def test_the_same_ranks_resume_bit_for_bit(tiny, options, world, taken):
    first = team(tiny, world, augment=STEPS, **options)
    for stream in first:
        stream.set_epoch(3)
    loops = [iter(stream) for stream in first]
    assume(taken <= len(first[0]))
    for loop in loops:
        list(islice(loop, taken))
    state = first[-1].state_dict()
    assert state == first[0].state_dict()
    assert len(json.dumps(state)) < 1200
    second = team(tiny, world, state, augment=STEPS, **options)
    for loop, stream, resumed in zip(loops, first, second, strict=True):
        resumed.set_epoch(3)
        rest = list(loop)
        assert len(resumed) == len(stream) == taken + len(rest)
        assert_same(list(resumed), rest)
        assert stream.epoch == resumed.epoch == 4
    assert_same(list(second[0]), list(first[0]))


@settings(max_examples=10)
@given(BUDGETS, st.lists(st.integers(1, 3), min_size=2, max_size=3))
def test_other_ranks_get_the_rest_with_the_same_augmentations(tiny, options, worlds):
    state, batches = None, []
    for number, world in enumerate(worlds, start=1):
        streams = team(tiny, world, state, augment=STEPS, **options)
        assert len({len(stream) for stream in streams}) == 1
        taken = None if number == len(worlds) else min(2, len(streams[0]) // 4)
        batches += [batch for stream in streams for batch in islice(stream, taken)]
        state = streams[0].state_dict()
    assert sorted(keys(batches)) == KEYS
    assert_same(pictures(batches), pictures(Stream(tiny, batch_size=1, augment=STEPS)))


def test_a_state_from_after_the_loop_starts_the_next_epoch(tiny):
    stream, resumed = Stream(tiny, batch_size=8), Stream(tiny, batch_size=8)
    list(stream)
    resumed.load_state_dict(stream.state_dict())
    assert_same(list(pickle.loads(pickle.dumps(resumed))), list(stream))


def test_resuming_reads_no_window_that_was_used_up(tiny, monkeypatch):
    options = {"batch_size": 5, "window_bytes": 20_000}
    first, reads, read = Stream(tiny, **options), [], Store.read_row_group
    list(islice(first, len(first) - 1))
    [resumed] = team(tiny, 1, first.state_dict(), **options)
    monkeypatch.setattr(Store, "read_row_group", lambda *call: reads.append(call) or read(*call))
    assert len(keys(resumed)) == 5
    assert len(reads) <= 3 < sum(len(part.row_groups) for part in tiny.parts)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 5}, "batch_size was 4 and is now 5"),
        ({"seed": 1}, "seed was 0"),
        ({"augment": augment.RandomFlip(0.2)}, r"augment was \[\] and is now .*p=0.2"),
        ({"max_pixels": 900}, "max_pixels was None"),
    ],
)
def test_a_state_of_other_settings_is_refused(tiny, change, named):
    with pytest.raises(SettingError, match=named):
        team(tiny, 1, Stream(tiny, batch_size=4).state_dict(), **{"batch_size": 4} | change)


def test_a_state_fits_a_copy_of_its_store_and_no_other(tiny, store, tmp_path):
    state = Stream(tiny, batch_size=4).state_dict()
    team(shutil.copytree(tiny.path, tmp_path / "copy"), 2, state, batch_size=4)
    with pytest.raises(SettingError, match="the store was 70 samples"):
        team(store, 1, state, batch_size=4)
    with pytest.raises(SettingError, match="not a Stream's state"):
        team(tiny, 1, {"model": 1}, batch_size=4)


def test_too_few_samples_are_an_error_with_remedies(tiny):
    for world, batch_size in ((71, 8), (3, 1)):
        with pytest.raises(SettingError, match=f"70 samples .* {world} ranks .*remainder="):
            list(Stream(tiny, batch_size=batch_size, rank=0, world_size=world))
    assert [len(list(s)) for s in team(tiny, 3, batch_size=1, remainder="drop")] == [23] * 3
    assert [len(list(s)) for s in team(tiny, 3, batch_size=1, remainder="uneven")] == [24, 23, 23]


def test_evaluation_starts_with_the_largest_batch_of_all_windows(tiny):
    stream = Stream(tiny, batch_size=4, shuffle=False, window_bytes=30_000)
    sizes = [batch["image"].numel() for batch in stream]
    assert sizes[0] == max(sizes)


def test_a_large_store_is_counted_in_tasks(cluster, tiny, monkeypatch):
    options = {"max_pixels": 2000, "augment": STEPS, "window_bytes": 40_000}
    expected = list(Stream(tiny, **options))
    monkeypatch.setattr(tables, "LARGE_STORE", 10)
    assert_same(list(Stream(tiny, **options)), expected)


def test_operators_draw_anew_each_epoch_and_the_cluster_gives_the_same_batches(cluster, tiny):
    own = np.random.default_rng(0)

    def noisy(sample):
        sample["image"][0, 0] = np.random.randint(0, 255, 3)
        return sample | {"noise": np.array([np.random.rand(), own.random()])}

    options = {"batch_size": 6, "augment": STEPS, "operators": [noisy], "window_bytes": 60_000}
    local, remote = (
        Stream(tiny, rank=1, world_size=2, normalize=ocl_ops.IMAGENET, decode_on=place, **options)
        for place in ("threads", "cluster")
    )
    np.random.seed(5)
    epochs = [list(local), list(local)]
    assert np.random.rand() == np.random.RandomState(5).rand()  # The user's draws are untouched.
    assert own.random() == np.random.default_rng(0).random()
    noise = np.concatenate([batch["noise"] for epoch in epochs for batch in epoch])
    assert len(np.unique(noise)) == noise.size
    assert_same(list(remote), epochs[0])
    assert_same(next(iter(remote)), epochs[1][0])
    for wrong in (lambda s: None, lambda s: s | {"image": s["image"][1:]}):
        with pytest.raises(SettingError, match="one sample whose 'image' keeps its size"):
            list(Stream(tiny, batch_size=6, operators=wrong))


@pytest.mark.parametrize("budget", [{"batch_size": 4}, {"max_pixels": 1500}])
def test_a_live_dataset_keeps_the_promises(dataset, tiny, budget):
    options = budget | {"augment": STEPS, "window_bytes": 30_000}
    streams = team(dataset, 3, **options)
    epochs = [list(stream) for stream in streams]
    assert len({len(batches) for batches in epochs}) == 1
    batches = [batch for batches in epochs for batch in batches]
    assert Counter(keys(batches)) == Counter(KEYS)
    assert_same(pictures(batches), pictures(Stream(tiny, **options)))

    loop = iter(streams[1])
    head = list(islice(loop, 3))
    resumed = team(dataset, 3, streams[1].state_dict(), **options)[1]
    assert_same(list(resumed), list(loop))
    assert keys(head) != keys(epochs[1][:3])
    with pytest.raises(SourceError, match="no samples"):
        list(Stream(dataset.limit(0), **options))


def test_the_last_samples_on_more_ranks_need_only_another_remainder(tiny):
    stream = Stream(tiny, batch_size=4)
    seen = keys(islice(stream, 17))
    with pytest.raises(SettingError, match="2 samples in 1 batches cannot give 4 ranks"):
        list(team(tiny, 4, stream.state_dict(), batch_size=4)[0])
    resumed = team(tiny, 4, stream.state_dict(), batch_size=4, remainder="uneven")
    next(iter(resumed[0]))  # A peek, which `set_epoch` undoes.
    resumed[0].set_epoch(0)
    assert sorted(seen + [key for each in resumed for key in keys(each)]) == KEYS


def test_operators_are_told_apart_by_their_settings_and_not_their_addresses(tiny):
    class Scale:
        def __init__(self, gain):
            self.gain, self.helper = gain, object()

        def __call__(self, sample, **_):
            return sample

    state = Stream(tiny, batch_size=4, operators=partial(Scale(1), own=object())).state_dict()
    team(tiny, 1, state, batch_size=4, operators=partial(Scale(1), own=object()))
    with pytest.raises(SettingError, match="operators was"):
        team(tiny, 1, state, batch_size=4, operators=partial(Scale(2), own=object()))


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("budget", [{"max_pixels": 1500}, {"batch_size": 6, "max_pixels": 900}])
def test_all_epochs_take_the_same_number_of_steps(tiny, world, budget):
    stream = Stream(tiny, augment=STEPS, rank=0, world_size=world, window_bytes=60_000, **budget)
    lengths = set()
    for epoch in range(60):
        stream.set_epoch(epoch)
        lengths.add(len(stream))
    assert lengths == {len(list(stream))}


def test_an_unused_iterator_is_no_epoch_and_a_step_skips_batches(tiny):
    stream = Stream(tiny, batch_size=8)
    iter(stream)
    assert stream.epoch == 0
    whole = list(stream)
    stream.set_epoch(0, step=3)
    assert_same(list(stream), whole[3:])


def test_a_state_of_the_last_release_restarts_its_epoch_with_a_warning(caplog):
    release = Path(__file__).parent / "data" / "release-0.2.0"
    states = json.loads((release / "states.json").read_text())
    options = {"batch_size": 2, "seed": 3, "fields": ["image", "instance_bbox"]}
    options["augment"] = [augment.Resize(64), augment.RandomFlip()]
    [later] = team(release / "voc-parquet", 1, states["after_epoch_1"], **options)
    assert (later.epoch, caplog.text) == (2, "")
    [stream] = team(release / "voc-parquet", 1, states["within_epoch_1"], **options)
    assert "epoch 1 starts again" in caplog.text
    assert (stream.epoch, len(set(keys(stream)))) == (1, 6)
    with pytest.raises(SettingError, match="seed was 3"):
        team(release / "voc-parquet", 1, states["within_epoch_1"], **options | {"seed": 4})


@pytest.mark.parametrize("name", ["augment", "batch_size", "epoch", "normalize", "transform"])
def test_no_attribute_is_accepted_and_ignored(tiny, name):
    with pytest.raises(AttributeError, match=f"{name!r} cannot be set"):
        setattr(Stream(tiny, batch_size=4), name, [])


def test_kinds_are_obeyed_without_an_operator(tmp_path):
    row = {"__key__": "a", "image": photo(8, 10), "spots": np.array([[1, 2, 3, 4]], np.float32)}
    store = write_store([row], tmp_path / "spots", kinds={"spots": "plain"})
    [batch] = Stream(store, batch_size=1, kinds={"spots": "boxes"}, augment=augment.RandomFlip(1))
    assert batch["spots"].tolist() == [[[7, 2, 9, 4]]]
    filled = {"class_map": ocl_ops.Kind("label_map", fill=-1)}
    maps = write_store(
        [row | {"class_map": np.ones((8, 10, 1), np.uint8)}],
        tmp_path / "maps",
        kinds={"spots": "plain"},
    )
    [batch] = Stream(maps, batch_size=1, kinds=filled, pad_to_multiple=16)
    assert batch["class_map"].unique().tolist() == [-1, 1]
    with pytest.raises(SettingError, match="kinds names 'spot'"):
        Stream(store, batch_size=1, kinds={"spot": "boxes"})


def test_no_epoch_sees_what_an_operator_changed_in_another(tmp_path):
    def take(sample):
        sample["captions"].pop()
        sample["flags"][0] ^= True
        return sample

    labels = {"captions": ["a", "b", "c"], "flags": np.array([True, False])}
    stream = Stream(
        write_store([r | labels for r in rows()], tmp_path), batch_size=70, operators=take
    )
    for _ in range(2):
        [batch] = stream
        assert batch["captions"] == [["a", "b"]] * 70
        assert not batch["flags"].any()


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)


@pytest.mark.slow
def test_a_dataloaders_workers_are_refused(tiny):
    dataset = Wrapped(Stream(tiny, batch_size=8))
    with pytest.raises(SettingError, match="num_workers=0"):
        list(torch.utils.data.DataLoader(dataset, None, num_workers=2))
    assert sorted(keys(torch.utils.data.DataLoader(dataset, None))) == KEYS


def test_a_forked_child_cannot_go_on_with_its_parents_loop(tiny):
    stream = Stream(tiny, batch_size=8)
    loop = iter(stream)
    next(loop)
    if not (child := os.fork()):
        status = 1
        signal.alarm(60)
        try:
            with pytest.raises(SettingError, match="began in the parent"):
                next(loop)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(loop)) == 8


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000"}, 4),
        ({"cpu.max": "max 100000"}, 9),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 9),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, files, threads):
    write_files(tmp_path, {name: f"{text}\n".encode() for name, text in files.items()})
    monkeypatch.setattr(ranks, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert ranks.default_threads() == threads


def test_a_live_dataset_drops_its_last_and_draws_twins_apart(dataset):
    stream = Stream(
        dataset.union(dataset), batch_size=8, drop_last=True, augment=augment.RandomCrop(3)
    )
    batches = list(stream)
    assert [len(batch["__key__"]) for batch in batches] == [8] * (2 * COUNT // 8)
    assert len({image.numpy().tobytes() for b in batches for image in b["image"]}) > 130
