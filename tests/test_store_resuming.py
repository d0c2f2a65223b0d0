"""Interrupted writes, writers that meet, and what counts as the same work."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, by_key, photo

import ocl_ops
from ocl_ops import OclOpsError, ops
from ocl_ops.fields.kinds import KEY
from ocl_ops.io.folder import Folder
from ocl_ops.store import lease
from ocl_ops.store.resuming import Resumable


class NotesReader(ocl_ops.Reader):
    def __init__(self, folder):
        self.folder = folder
        super().__init__((n, 64 << 20) for n in range(6))

    def load(self, n, repairs):
        repairs["counted"] += 1
        return {KEY: str(n), "text": self.folder.read(f"{n}.txt").decode()}


class Notes:
    """Six text files, a task each. Runs can be made to fail once four samples have been seen."""

    def __init__(self, root, source=None, out=None):
        self.root, self.out = root, out or root / "store"
        self.folder = Folder.at(source or root)
        for n in range(6):
            self.folder.write(f"{n}.txt", f"note {n}".encode())
        (root / "table").write_text("a")

    def dataset(self, suffix=""):
        root = self.root

        def operator(sample):
            if (root / "fail").exists() and len(list(root.glob("seen-*"))) >= 4:
                time.sleep(0.5)  # The other core's task gets to finish.
                raise RuntimeError("interrupted")
            (root / f"seen-{sample[KEY]}").touch()
            return sample | {"text": sample["text"] + (root / "table").read_text() + suffix}

        return ocl_ops.apply(NotesReader(self.folder).to_dataset(), operator)

    def seen(self):
        """The keys that the operator has seen since the last call."""
        return {path.unlink() or path.name[5:] for path in list(self.root.glob("seen-*"))}

    def interrupt(self, ds, **options):
        (self.root / "fail").touch()
        with pytest.raises(OclOpsError, match="interrupted"):
            ocl_ops.write(ds, self.out, **options)
        time.sleep(0.7)  # So does a task that Ray is still cancelling.
        (self.root / "fail").unlink()
        return self.seen()

    def texts(self):
        return [sample["text"] for _, sample in sorted(by_key(self.out).items())]


def test_a_second_run_does_only_the_rest_and_what_has_changed(cluster, tmp_path, caplog):
    notes = Notes(tmp_path)
    first = notes.interrupt(notes.dataset())
    with pytest.raises(OclOpsError, match="not been committed"):
        ocl_ops.read(notes.out)

    receipts = [json.loads(path.read_text()) for path in notes.out.rglob("*.result")]
    [edited], [damaged] = (map(os.path.basename, each["sources"]) for each in receipts[:2])
    dates = (status := (tmp_path / edited).stat()).st_atime_ns, status.st_mtime_ns
    (tmp_path / edited).write_text(f"NOTE {edited[0]}")
    os.utime(tmp_path / edited, ns=dates)
    next(notes.out.rglob(receipts[1]["parts"][0][0]["name"])).write_bytes(b"")

    store = ocl_ops.write(ds := notes.dataset(), notes.out, resume=True)
    assert "MapBatches(operator)" in ds.stats()
    assert notes.seen() == set("012345") - first | {edited[0], damaged[0]}
    assert f"Resuming: {len(first) - 2} of 6 tasks" in caplog.text
    assert (store.report["read"], store.report["repairs"]) == (6, {"counted": 6})
    assert sorted(os.listdir(notes.out)) == ["_manifest.json", *(p.name for p in store.parts)]
    whole = ocl_ops.write(notes.dataset(), tmp_path / "whole")
    assert_same(list(ocl_ops.samples(store)), list(ocl_ops.samples(whole)))


@pytest.mark.parametrize("work", ["a function", "a function, then Ray's own step"])
def test_a_users_work_is_never_answered_from_stale_parts(cluster, tmp_path, work, caplog):
    notes, mixed = Notes(tmp_path), "Ray" in work

    def dataset():
        return notes.dataset().limit(9) if mixed else notes.dataset()

    notes.interrupt(dataset())
    (tmp_path / "table").write_text("b")
    ocl_ops.write(dataset(), notes.out, resume=mixed or None)
    assert notes.texts() == [f"note {n}b" for n in range(6)]
    assert len(notes.seen()) == len(pq.read_table(notes.out)) == 6
    assert ("done anew" if mixed else "With resume=True") in caplog.text


@pytest.mark.parametrize(
    ("change", "resumes"), [("", True), ("resume=False", False), ("a setting", False)]
)
def test_our_own_work_resumes_by_itself(
    cluster, store, tmp_path, monkeypatch, caplog, change, resumes
):
    def write(kept, **options):
        ds = ocl_ops.apply(ocl_ops.read(store), ops.KeepEntries([kept]))
        return ocl_ops.write(ds, tmp_path, **options)

    with monkeypatch.context() as patch:
        patch.setattr("ocl_ops.store.commit.Transaction.commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write("instance_bbox")
    next(tmp_path.rglob("part-*-0000002-*")).unlink()
    kept = "instance_category" if change == "a setting" else "instance_bbox"
    written = write(kept, resume=False if change == "resume=False" else None)
    assert ("Resuming: 5 of 6 tasks" in caplog.text) == resumes
    expected = [{name: s[name] for name in (KEY, kept)} for s in ocl_ops.samples(store)]
    assert_same(list(ocl_ops.samples(written)), expected)


def test_an_overwrite_that_dies_at_any_step_leaves_one_whole_store(cluster, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    class Dying(type(Folder.at(tmp_path).fs)):
        def move(self, source, target):
            if not (steps := vars(self).setdefault("steps", [0, 0, 0])):
                raise Killed
            steps.pop()
            super().move(source, target)

    def kill(*_):
        raise Killed

    notes = Notes(tmp_path)
    ocl_ops.write(notes.dataset("old"), notes.out)
    for dies, ending in (("moving", "old"), ("sweeping", "new")):
        with monkeypatch.context() as patch:
            patch.setattr(
                "ocl_ops.store.commit.Transaction.abort", lambda self, **_: self.lease.release()
            )
            patch.setattr("ocl_ops.store.commit.Transaction._sweep", kill)
            if dies == "moving":
                patch.setattr("pyarrow.fs.LocalFileSystem", Dying)
            notes.seen()
            with pytest.raises(Killed):
                ocl_ops.write(notes.dataset("new"), notes.out, overwrite=True, resume=True)
        assert notes.texts() == [f"note {n}a{ending}" for n in range(6)]
    assert notes.seen() == set()
    store = ocl_ops.write(notes.dataset(), notes.out, overwrite=True)
    assert sorted(os.listdir(notes.out)) == ["_manifest.json", *(p.name for p in store.parts)]


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.05)


@pytest.mark.usefixtures("quick_leases")
def test_a_second_writer_is_refused_and_harms_nothing(cluster, tmp_path):
    notes = Notes(tmp_path)

    def wait(sample):
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return sample

    with ThreadPoolExecutor() as pool:
        first = pool.submit(ocl_ops.write, ocl_ops.apply(notes.dataset(), wait), notes.out)
        try:
            while not (list(tmp_path.glob("seen-*")) or first.done()):
                time.sleep(0.05)
            with pytest.raises(OclOpsError, match=f"being written by process {os.getpid()}"):
                ocl_ops.write(notes.dataset("second"), notes.out, overwrite=True)
        finally:
            (tmp_path / "go").touch()
        first.result()
    assert notes.texts() == [f"note {n}a" for n in range(6)]


@pytest.mark.usefixtures("quick_leases")
def test_of_writers_that_start_together_exactly_one_goes_on(tmp_path):
    together, leases = threading.Barrier(5), [lease.Lease(Folder.at(tmp_path)) for _ in range(5)]

    def wins(each):
        together.wait()
        try:
            each.acquire()
        except OclOpsError:
            each.release()
        return each.is_held()

    with ThreadPoolExecutor(5) as pool:
        assert sum(pool.map(wins, leases)) == 1
    for each in leases:
        each.release()


def test_a_silent_writer_is_replaced_and_knows_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_SILENCE_SECONDS", 0.1)
    stalled, second = lease.Lease(Folder.at(tmp_path)), lease.Lease(Folder.at(tmp_path))
    stalled.acquire()
    second.acquire()
    assert (stalled.is_held(), second.is_held()) == (False, True)
    stalled.release()
    second.release()


PROGRAM = """
import sys
from ocl_ops import ops
from ocl_ops.store.resuming import Resumable
print(Resumable()._digest([{"cat", "dog", "bird"}, ops.DropEntries(["a", "b", "c"])]))
"""


@pytest.mark.slow
def test_equal_settings_have_one_digest_in_every_process():
    runs = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", PROGRAM], env=e) for e in runs)
    assert first == second


def test_tasks_may_carry_megabytes(cluster, tmp_path):
    class Large(ocl_ops.Reader):
        def load(self, text, repairs):
            return {KEY: text[0]}

    ds = Large([("x" * 2**21, 1)]).to_dataset()
    assert ds.count() == len(ocl_ops.write(ds, tmp_path)) == 1


def test_a_users_function_is_found_wherever_it_is_held(cluster, synthetic, store):
    class Outside(ops.KeepEntries):
        pass

    for ds in (ocl_ops.read_voc(synthetic), ocl_ops.read(store)):
        ds = ocl_ops.resize(ocl_ops.apply(ds, ops.InstanceMasksToDenseMasks()), 32)
        assert Resumable.of(ds).names
        assert not Resumable.of(ds).users_code
    for operator in (
        lambda sample: sample,
        ops.Filter(bool_of, ["image"]),
        ops.SimpleTransform({"image": np.load}),
        ops.SimpleTransform({"image": partial(open, mode="rb")}),
        Outside(["image"]),
    ):
        assert Resumable.of(ocl_ops.apply(ds, operator)).users_code
    first, second = (Resumable.of(ocl_ops.from_torch([photo(8, 8)])) for _ in "12")
    assert first.users_code
    assert first.names == second.names != {}


def bool_of(value):
    return True
