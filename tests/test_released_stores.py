"""Stores that release 0.2.0 wrote from generated data. They are never rewritten."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import by_key

import ocl_ops

RELEASE = Path(__file__).parent / "data" / "release-0.2.0"
RECORDED = json.loads((RELEASE / "samples.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_every_field_reads_as_the_release_read_it(name):
    found = by_key(RELEASE / name)
    assert found.keys() == RECORDED[name].keys()
    for key, recorded in RECORDED[name].items():
        assert found[key].keys() == recorded.keys()
        for field, expected in recorded.items():
            value = found[key][field]
            if isinstance(value, np.ndarray):
                assert [list(value.shape), value.dtype] == [expected["shape"], expected["dtype"]]
                assert value.sum() / max(value.size, 1) == pytest.approx(expected["mean"], 1e-3)
            else:
                assert value == expected


@pytest.mark.parametrize("name", RECORDED)
def test_every_sample_and_field_streams(name):
    batches = list(ocl_ops.Stream(RELEASE / name, batch_size=4))
    assert sorted(key for batch in batches for key in batch["__key__"]) == sorted(RECORDED[name])
    stored = {field for sample in RECORDED[name].values() for field in sample}
    assert all(stored <= batch.keys() for batch in batches)
