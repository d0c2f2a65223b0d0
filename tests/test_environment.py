"""Links, odd names, and places where nothing may be written."""

import logging
import os
import subprocess
import sys

import pytest
from helpers import write_files, write_store

import ocl_ops
from ocl_ops import BadSample, Folder, OclOpsError, Report
from ocl_ops.cli.main import main

LOOP = "from ocl_ops.jit import kernel\n@kernel\ndef add(a, b): return a + b\nprint(add(1, 2))"
HOSTILE = "a\x1b[2J\x9b\r\u202e.jpg"


@pytest.mark.parametrize(
    ("links", "more"),
    [
        ({"photos": "."}, []),
        ({"one": ".", "two": ".", "a/up": "..", "a/deep/top": "../.."}, []),
        ({"a/above": "../.."}, []),
        ({"a/to-b": "../b", "b/to-a": "../a"}, []),
        ({"a/deep/to-b": "../../b", "b/to-deep": "../a/deep"}, []),
        ({"val": "b", "b/self": ".", "b/up": ".."}, ["val/3"]),
        ({"away": "../outside", "../outside/back": "../root"}, ["away/4"]),
        ({"dangling": "nowhere", "knot": "knot"}, ["dangling", "knot"]),
    ],
)
def test_links_are_followed_but_never_in_a_circle(tmp_path, links, more):
    names = ["a/1", "a/deep/2", "b/3"]
    root = write_files(tmp_path / "root", dict.fromkeys([*names, "../outside/4"], b"."))
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert list(Folder.at(root).files(recursive=True)) == sorted(names + more)


def test_a_name_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).touch()
    with pytest.raises(OclOpsError, match=r"caf.*jpg is not UTF-8"):
        Folder.at(tmp_path).files(recursive=True)


def test_control_characters_reach_no_log_error_or_output(tmp_path, caplog, capsys, monkeypatch):
    report = Report(1, set_aside=[BadSample("corrupt image", HOSTILE, HOSTILE)])
    with caplog.at_level(logging.INFO):
        report.check_and_log(None)
    with pytest.raises(OclOpsError) as refusal:
        report.check(0)
    kinds = {"label": ocl_ops.Kind(class_names={0: HOSTILE})}
    write_store([{"__key__": HOSTILE, "label": 0, HOSTILE: 1}], tmp_path, kinds=kinds)
    for store in (tmp_path, tmp_path / HOSTILE):
        monkeypatch.setattr(sys, "argv", ["ocl-ops", "inspect", str(store)])
        with pytest.raises(SystemExit):
            main()
    for text in ("".join(caplog.messages), str(refusal.value), *capsys.readouterr()):
        assert r"a\x1b[2J\x9b" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_second_process_finds_a_loop_compiled(tmp_path):
    program = f"{LOOP}\nprint(len(add.stats.cache_hits))"
    command = [sys.executable, write_files(tmp_path, {"loop.py": program.encode()}) / "loop.py"]
    assert [subprocess.check_output(command) for _ in "12"] == [b"3\n0\n", b"3\n1\n"]


@pytest.mark.slow
def test_loops_compile_where_no_cache_can_be_written(tmp_path):
    """Files stand where the cache's folders would go, which stops even root."""
    write_files(tmp_path, {"loop.py": LOOP.encode(), "__pycache__": b"", "home": b""})
    env = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    env["HOME"] = str(tmp_path / "home")
    assert subprocess.check_output([sys.executable, tmp_path / "loop.py"], env=env) == b"3\n"


@pytest.mark.slow
def test_loops_that_two_processes_compiled_work_together(tmp_path):
    """Numba's `min` and `max` are one closure, which it tells apart by a number alone."""
    program = (
        "import sys, numpy\nfrom ocl_ops.jit import kernel\n"
        "@kernel\ndef least(values): return min(values)\n"
        "@kernel\ndef most(values): return max(values)\n"
        "print(*(globals()[name](numpy.arange(5)) for name in sys.argv[1:]))"
    )
    command = [sys.executable, write_files(tmp_path, {"loop.py": program.encode()}) / "loop.py"]
    runs = ["least"], ["most"], ["least", "most"]
    assert [subprocess.check_output(command + names) for names in runs][-1] == b"0 4\n"
