"""The runner of `make gpu-check`. CI runs its checks themselves, with DEVICE=cpu."""

import os
import sys

import gpu
import pytest


def flaky(name, folder, device):
    if name == "crashes":
        os._exit(1)
    return [(device, str(1 / (name != "raises")), "ok")]


def test_checks_go_on_after_an_error_and_a_crash(tmp_path):
    rows = gpu.results(["raises", "crashes", "works"], tmp_path, "cpu", 60, flaky)
    verdicts = [(row[0], row[-1]) for row in rows]
    assert verdicts == [("raises", "FAILED"), ("crashes", "FAILED"), ("works", "ok")]


def test_a_missing_import_is_named_before_any_check(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(gpu.NEEDED, "no_such_module", "gpu")
    with pytest.raises(SystemExit, match=r"Cannot import no_such_module.*\[gpu\]"):
        gpu.main()
