"""Interrupted writes, writers that meet, and what counts as the same work."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, by_key

import ocl_ops
from ocl_ops import OclOpsError
from ocl_ops.engine.fingerprint import fingerprint
from ocl_ops.engine.source import read_items
from ocl_ops.errors import BadSample
from ocl_ops.fields.kinds import CANONICAL, KEY
from ocl_ops.io.folder import Folder
from ocl_ops.store import lease
from ocl_ops.store.resuming import Resumable

pytestmark = pytest.mark.usefixtures("cluster")


class Notes:
    """Six text files, a task each. Runs can be made to fail once four samples have been seen."""

    def __init__(self, root, source=None, out=None):
        self.root, self.out = root, out or root / "store"
        self.folder = Folder.at(source or root)
        for n in range(6):
            self.folder.write(f"{n}.txt", f"note {n}".encode())
        (root / "table").write_text("a")

    def dataset(self, suffix="", **options):
        root, folder = self.root, self.folder

        def load(n, repairs):
            repairs["counted"] += 1
            if not (text := folder.read(f"{n}.txt").decode()):
                raise BadSample("empty", file=f"{n}.txt")
            return {KEY: str(n), "text": text}

        def operator(sample):
            if (root / "fail").exists() and len(list(root.glob("seen-*"))) >= 4:
                time.sleep(0.5)  # The other core's task gets to finish.
                raise RuntimeError("interrupted")
            (root / f"seen-{sample[KEY]}").touch()
            return sample | {"text": sample["text"] + (root / "table").read_text() + suffix}

        items = [(n, 64 << 20) for n in range(6)]
        ds = read_items("Notes", items, load, {KEY: CANONICAL[KEY]}, **options)
        return ocl_ops.apply(ds, operator)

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


def test_a_second_run_does_only_the_rest_and_what_has_changed(tmp_path, capsys):
    notes = Notes(tmp_path)
    first = notes.interrupt(notes.dataset())
    with pytest.raises(OclOpsError, match="not been committed"):
        ocl_ops.read(notes.out)

    receipts = [json.loads(path.read_text()) for path in notes.out.rglob("*.receipt")]
    [edited], [damaged] = (map(os.path.basename, each["sources"]) for each in receipts[:2])
    dates = (status := (tmp_path / edited).stat()).st_atime_ns, status.st_mtime_ns
    (tmp_path / edited).write_text(f"NOTE {edited[0]}")
    os.utime(tmp_path / edited, ns=dates)
    next(notes.out.rglob(receipts[1]["parts"][0][0]["name"])).write_bytes(b"")

    store = ocl_ops.write(notes.dataset(), notes.out)
    assert notes.seen() == set("012345") - first | {edited[0], damaged[0]}
    assert f"Resuming: {len(first) - 2} of 6 tasks" in capsys.readouterr().err
    assert (store.report["read"], store.report["repairs"]) == (6, {"counted": 6})
    assert sorted(os.listdir(notes.out)) == ["_manifest.json", *(p.name for p in store.parts)]
    whole = ocl_ops.write(notes.dataset(), tmp_path / "whole")
    assert_same(list(ocl_ops.samples(store)), list(ocl_ops.samples(whole)))


@pytest.mark.parametrize("change", ["operator", "side file", "untraceable", "Ray's own step"])
def test_other_work_is_never_answered_from_stale_parts(tmp_path, change):
    notes = Notes(tmp_path)

    def dataset(suffix=""):
        ds = notes.dataset(suffix, resumable=change != "untraceable")
        return ds.limit(9) if change == "Ray's own step" else ds

    notes.interrupt(dataset())
    (tmp_path / "table").write_text("b") if change == "side file" else None
    ocl_ops.write(dataset("!" * (change == "operator")), notes.out)
    ending = {"operator": "a!", "side file": "b"}.get(change, "a")
    assert notes.texts() == [f"note {n}{ending}" for n in range(6)]
    assert len(notes.seen()) == len(pq.read_table(notes.out)) == 6


def test_an_overwrite_that_dies_at_any_step_leaves_one_whole_store(tmp_path, monkeypatch):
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
                "ocl_ops.store.commit.Transaction.abort", lambda self: self.lease.release()
            )
            patch.setattr("ocl_ops.store.commit.Transaction._sweep", kill)
            if dies == "moving":
                patch.setattr("pyarrow.fs.LocalFileSystem", Dying)
            notes.seen()
            with pytest.raises(Killed):
                ocl_ops.write(notes.dataset("new"), notes.out, overwrite=True)
        assert notes.texts() == [f"note {n}a{ending}" for n in range(6)]
    assert notes.seen() == set()
    store = ocl_ops.write(notes.dataset(), notes.out, overwrite=True)
    assert sorted(os.listdir(notes.out)) == ["_manifest.json", *(p.name for p in store.parts)]


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.05)


@pytest.mark.usefixtures("quick_leases")
def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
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
import functools, os
from dataclasses import dataclass
import numpy as np
import helper
from ocl_ops import ops
from ocl_ops.engine.fingerprint import fingerprint

KEEP, WEIGHTS, UNUSED = {"cat", "dog", "bird"}, np.arange(3), 1

def double(x):
    return x * 2

def recursive(x):
    return x and recursive(x - 1) + 3

@dataclass
class Scale:
    by: int = 4

    @property
    def more(self):
        return self.by + 5

    def __call__(self, x, extra=6):
        from late import LATE
        return [double(x) + WEIGHTS + helper.f(x) + LATE for name in KEEP], os.getenv("MODE")

def closure(n):
    return lambda x: recursive(x) + n

steps = [Scale(), closure(7), functools.partial(double, 8), ops.InstanceMasksToDenseMasks()]
print(fingerprint(steps)[0])
"""
EDITS = [
    *[('"bird"', '"fish"'), ("arange(3)", "arange(3.0)"), ("x * 2", "x + 2"), ("+ 3", "+ 9")],
    *[("Scale()", "Scale(9)"), ("+ 5", "+ 9"), ("extra=6", "extra=9"), ("(7)", "(9)")],
    *[("double, 8", "double, 9"), ("N = 1", "N = 9"), ("LATE = 1", "LATE = 9"), ("'a'", "'b'")],
]


def test_a_fingerprint_follows_the_code_and_not_the_process(tmp_path):
    files = {
        "program.py": PROGRAM,
        "helper.py": "import os\nos.environ['MODE'] = 'a'\nN = 1\ndef f(x): return x + N",
        "late.py": "LATE = 1",
    }
    folders = []
    for index, edit in enumerate([("", ""), ("np.arange(3), 1", "np.arange(3), 2\n\n"), *EDITS]):
        folders.append(tmp_path / str(index))
        folders[-1].mkdir()
        for name, text in files.items():
            (folders[-1] / name).write_text(text.replace(*edit))
    driver = (
        "import runpy, sys\n"
        "for folder in sys.argv[1:]:\n"
        "    sys.path.insert(0, folder)\n"
        "    runpy.run_path(folder + '/program.py', run_name='__main__')\n"
        "    del sys.modules['helper'], sys.modules['late']"
    )

    def digests(seed, folders):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", driver, *folders], env=env).split()

    found = digests("1", folders)
    assert digests("2", folders[:1]) == found[:1] == found[1:2]
    assert len(set(found[1:])) == 1 + len(EDITS)


def test_tasks_may_carry_megabytes(tmp_path):
    ds = read_items("Large", [("x" * 2**21, 1)], lambda text, _: {KEY: text[0]}, {})
    assert ds.count() == len(ocl_ops.write(ds, tmp_path)) == 1


def test_what_cannot_be_pinned_down_has_no_fingerprint():
    lock = threading.Lock()
    assert fingerprint(lambda: np.zeros(1))
    assert fingerprint(lambda: lock) is None
    assert fingerprint(lambda cv2: cv2.imread("depth.png")) is None


def test_the_readers_and_operators_have_fingerprints(synthetic, store):
    for ds in (ocl_ops.read_voc(synthetic), ocl_ops.read(store)):
        ds = ocl_ops.resize(ocl_ops.apply(ds, ocl_ops.ops.InstanceMasksToDenseMasks()), 32)
        assert all(Resumable.of(ds, "parquet").names)
