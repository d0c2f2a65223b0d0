import json

import numpy as np
import pytest
from helpers import assert_same, by_key

import ocl_ops
from ocl_ops import ops


def column(*values, dtype=np.uint8):
    """A (1,N,1) label map."""
    return np.array(values, dtype).reshape(1, -1, 1)


def planes(*rows):
    return np.array(rows, np.uint8)[:, None, :, None]


def restore(value):
    if isinstance(value, dict) and "$" in value:
        array = np.array(value["data"], value["dtype"]).reshape(value["shape"])
        array.flags.writeable = False
        return array
    if isinstance(value, dict):
        return {name: restore(item) for name, item in value.items()}
    return value


def test_the_results_that_oclf_gave(shared):
    cases = map(json.loads, (shared / "operator-cases.jsonl").read_text().splitlines())
    cases = [case for case in cases if hasattr(ops, case["op"])]
    assert len(cases) >= 36
    for case in cases:
        operator = getattr(ops, case["op"])
        operator = operator if case["init"] is None else operator(**case["init"])
        assert_same(operator(restore(case["input"])), restore(case["output"]))


def test_one_hot_planes():
    assert_same(
        ops.IntegerToOneHotMask()(column(0, 3, 1, 255)), planes([0, 0, 1, 0], [0] * 4, [0, 1, 0, 0])
    )
    assert ops.IntegerToOneHotMask()(column(0, 255)).shape == (0, 1, 2, 1)
    assert ops.IntegerToOneHotMask(False)(column(0, 255)).shape == (256, 1, 2, 1)
    assert ops.IntegerToOneHotMask()(column(255, 256, dtype=np.int32)).sum() == 1
    ids = np.random.default_rng(0).integers(0, 4, (2, 3, 5))
    assert_same(ops.IntegerToOneHotMask(False, -1)(ids), np.eye(4, dtype=np.uint8)[ids])
    with pytest.raises(ValueError, match="at least 0"):
        ops.IntegerToOneHotMask()(column(-1, dtype=np.int8))
    with pytest.raises(IndexError, match="max_instances"):
        ops.IntegerToOneHotMask(max_instances=2)(column(3))


def test_voc_masks_take_the_majority_class_and_drop_gaps():
    masks = planes([1, 1, 1, 1, 0, 0], [0] * 6, [0, 0, 0, 0, 1, 1])
    given = {"segmentation-instance": masks, "segmentation-class": column(7, 7, 5, 255, 9, 2)}
    out = ops.VOCInstanceMasksToDenseMasks()(given)
    assert_same(out["segmentation-instance"], planes([7, 7, 7, 0, 0, 0], [0, 0, 0, 0, 2, 2]))
    assert_same(out["instance_category"], np.array([7, 2], np.uint8))
    assert_same(out["ignore_mask"], planes([0, 0, 0, 1, 0, 0]).astype(bool))
    assert given["segmentation-instance"] is masks


def test_voc_masks_keep_objects_that_have_none(store):
    operators = [
        ops.VOCInstanceMasksToDenseMasks("instance_mask", "class_map"),
        ops.DropEntries("ignore_mask"),
    ]
    expected = {key: ops.InstanceMasksToDenseMasks()(each) for key, each in by_key(store).items()}
    assert_same(by_key(ocl_ops.apply(ocl_ops.read(store), operators)), expected)


def test_dense_masks():
    convert = ops.InstanceMasksToDenseMasks.convert
    assert_same(convert(planes([255, 0]), [3]), planes([3, 0]))
    assert convert(np.zeros((0, 2, 2, 1), np.uint8), []).shape == (0, 2, 2, 1)
    for categories in ([0], [256], [1, 2]):
        with pytest.raises(ValueError, match="categories"):
            convert(planes([1, 0]), categories)


def test_segmentation_masks():
    convert = ops.AddSegmentationMaskFromInstanceMask.convert
    assert_same(convert(planes([5, 5, 0], [0, 2, 2], [5, 0, 0])), planes([0, 0, 2], [5, 5, 0]))
    assert_same(convert(np.zeros((0, 1, 2, 1), np.uint8)), planes([0, 0]))
    assert ops.expand_dense_mask(column(-1, 0, 1, dtype=int)[None])[:, 0, :, 0].tolist() == [
        [-1, 0, 0],
        [0, 0, 1],
    ]
    with pytest.raises(ValueError, match=r"\(1,H,W,1\)"):
        ops.expand_dense_mask(planes([1], [2]))


def test_absent_fields():
    given = {"image": np.zeros((2, 3)), "m": None, "b": None, "instance_bbox": np.zeros((0, 4))}
    assert_same(ops.AddImageSize()(given)["image_size"], np.array([2, 3]))
    assert_same(ops.AddEmptyMasks("m")(given)["m"], np.zeros((1, 2, 3, 1), np.uint8))
    assert_same(ops.AddEmptyBboxes("b")(given)["b"], np.full((1, 4), -1, np.float32))
    assert ops.AddEmptyBboxes()(given)["instance_bbox"].shape == (0, 4)
    assert ops.InstanceMasksToDenseMasks()(given).keys() == given.keys()
    assert ops.DropEntries("ab")({"a": 1, "ab": 2}) == {"a": 1}
