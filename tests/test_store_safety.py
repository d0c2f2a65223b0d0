"""Without Ray: what a write may delete, and what a script replaces."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.fs as pafs
import pytest

import ocl_ops
from ocl_ops import OclOpsError, demo
from ocl_ops.cli.commands import prepare, preview
from ocl_ops.cli.main import build_parser
from ocl_ops.io.folder import Folder
from ocl_ops.sources.containers.finding import find_containers
from ocl_ops.store import resuming
from ocl_ops.store.commit import Transaction
from ocl_ops.store.manifest import MANIFEST, Manifest
from ocl_ops.store.results import write_tables
from ocl_ops.store.store import Store


def begin(path, overwrite=False):
    return Transaction(Folder.at(path), "parquet", overwrite=overwrite)


@pytest.fixture
def transaction(tmp_path):
    yield (begun := begin(tmp_path / "store"))
    begun.lease.release()


def do_task(transaction):
    result = write_tables(transaction.workspace, 0, [pa.table({"__key__": ["a"]})], {}, {})
    resuming.save_result(transaction.workspace, "a.result", result, result.report, {})


def holds(transaction):
    return resuming.saved_result(transaction.workspace, "a.result", set())


def publish(path, made_by=""):
    transaction = begin(path, overwrite=True)
    do_task(transaction)
    [(part, kinds)] = holds(transaction).parts
    transaction.commit(Manifest(Folder.at(path), kinds, {"__key__": 1}, 0, [part], {}, made_by))


def test_a_users_file_is_not_taken_for_a_lease(tmp_path):
    (agreement := tmp_path / "_lease-agreement.txt").write_text("mine")
    with pytest.raises(OclOpsError, match="not empty"):
        begin(tmp_path)
    publish(tmp_path / "store")
    agreement = agreement.rename(tmp_path / "store" / agreement.name)
    publish(tmp_path / "store")
    assert agreement.read_text() == "mine"


def test_a_displaced_writer_deletes_nothing(transaction, tmp_path):
    transaction.lease.release()
    successor = begin(tmp_path / "store")
    do_task(successor)
    with pytest.raises(OclOpsError, match="took over"):
        transaction.keep_only(())
    transaction.abort()
    assert holds(successor)
    successor.abort()


def test_an_aborted_write_removes_only_its_empty_folders(tmp_path):
    transaction = begin(tmp_path / "a/b/c")
    (tmp_path / "a/mine").touch()
    transaction.abort()
    assert os.listdir(tmp_path / "a") == ["mine"]


def test_files_reach_the_disk_before_their_manifest_and_that_before_a_deletion(
    tmp_path, monkeypatch
):
    def note(descriptor):
        paths = (tmp_path, *tmp_path.rglob("*"))
        [path] = (each for each in paths if os.path.samestat(os.fstat(descriptor), each.stat()))
        visible = Store.open(tmp_path).made_by if (tmp_path / MANIFEST).exists() else None
        seen.append((path.suffix or "folder", visible, len(list(tmp_path.glob("part-*")))))

    monkeypatch.setattr(os, "fsync", note)
    for before, after, old_parts in ((None, "old", 0), ("old", "new", 1)):
        seen = []
        publish(tmp_path, after)
        assert seen == [
            (".parquet", before, old_parts),
            (".json", before, old_parts),
            ("folder", before, old_parts + 1),
            ("folder", after, old_parts + 1),
        ]
    assert sorted(os.listdir(tmp_path)) == [MANIFEST, Store.open(tmp_path).parts[0].name]


def job_for(*arguments, script="pipelines/voc.py"):
    return demo.Job(script, demo.pipeline_parser("", "").parse_args(map(str, arguments)))


def test_synthetic_data_does_not_replace_real_data_unasked(tmp_path):
    synthetic, real = job_for("--out", tmp_path), job_for("--out", tmp_path, "--source", "VOC")
    for earlier, allowed in ((synthetic, [True, True]), (real, [False, True])):
        publish(tmp_path, earlier.write_options["made_by"])
        assert [job.write_options["overwrite"] for job in (synthetic, real)] == allowed
    assert job_for("--out", tmp_path, "--overwrite").write_options["overwrite"]


def test_a_copy_of_a_script_does_not_replace_the_originals_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert job_for("--source", "VOC").write_options["made_by"] == "pipelines/voc.py"
    publish(tmp_path / "output/voc", "pipelines/voc.py")
    assert job_for("--source", "VOC").write_options["overwrite"]
    for copy in ("voc.py", "mine/pipelines/voc.py", "pipelines/mine.py"):
        job = job_for("--source", "VOC", "--out", "output/voc", script=copy)
        assert not job.write_options["overwrite"]


def test_a_suffix_goes_on_the_path(tmp_path):
    assert job_for("--out", "s3://b/x/?region=r").beside("-val") == "s3://b/x-val?region=r"
    assert job_for("--out", tmp_path / "why?").beside("-val") == f"{tmp_path}/why?-val"


def test_a_refused_range_does_not_show_keys(monkeypatch):
    bucket = pafs._MockFileSystem()
    monkeypatch.setattr(pafs, "FileSystem", SimpleNamespace(from_uri=lambda _: (bucket, "b")))
    with pytest.raises(OclOpsError, match="more than") as raised:
        find_containers("s3://KEY:SECRET@b/{0..9999999}.tar", bool, "tar")
    assert "SECRET" not in str(raised.value)


def test_commands_do_not_show_the_keys_in_an_address(tmp_path, monkeypatch, capsys):
    bucket, address = pafs._MockFileSystem(), "s3://KEY:SECRET@b/x"
    publish(tmp_path)
    monkeypatch.setattr(pafs, "FileSystem", SimpleNamespace(from_uri=lambda _: (bucket, "b/x")))
    written = Store(replace(Store.open(tmp_path).manifest, report={"set_aside": []}))
    monkeypatch.setattr(prepare, "_read", lambda *_: ("voc", None))
    monkeypatch.setattr(ocl_ops, "write", lambda *_, **__: written, raising=False)
    monkeypatch.setattr(preview, "open_stream", lambda *_, **__: [{}])
    prepare.run(build_parser().parse_args(["prepare", address, "out", "--format", "voc"]))
    assert capsys.readouterr().out.startswith("Read mock://b/x as voc")
    with pytest.raises(OclOpsError, match=r"^mock://b/x has no field"):
        preview.run(build_parser().parse_args(["preview", address, "-o", str(tmp_path / "a.png")]))
    with pytest.raises(OclOpsError, match=r"Nothing matches mock://b/x/\*\.tar"):
        find_containers(f"{address}/*.tar", bool, "tar")
