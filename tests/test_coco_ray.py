"""COCO through Ray: stores, operators, recipes and the pipeline."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, by_key
from PIL import Image
from pycocotools.coco import COCO
from test_coco import BLOCK, H, W, image, put, save, thing

import ocl_ops
from ocl_ops import ops, recipes

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools"),
]


@pytest.fixture(scope="module")
def real_coco(cluster, shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("coco-store")
    ocl_ops.write(ocl_ops.read_coco(shared / "coco2017"), path)
    return path


def test_the_real_sample_equals_pycocotools(shared, real_coco):
    folder = shared / "coco2017" / "annotations"
    things = COCO(folder / "instances_train2017.json")
    people = COCO(folder / "person_keypoints_train2017.json")
    texts = json.loads((folder / "captions_train2017.json").read_text())["annotations"]
    samples = by_key(real_coco)
    assert len(samples) == 50
    for id_, listed in things.imgs.items():
        sample, objects = samples[listed["file_name"][:-4]], things.imgToAnns[id_]
        picture = Image.open(shared / "coco2017" / "train2017" / listed["file_name"])
        assert np.abs(sample.pop("image") - np.array(picture.convert("RGB"), int)).mean() < 1
        boxes = np.reshape([each["bbox"] for each in objects], (-1, 4))
        np.testing.assert_allclose(
            sample.pop("instance_bbox"), np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], atol=0.02
        )
        points = [people.anns.get(each["id"], {}).get("keypoints", [0] * 51) for each in objects]
        masks = np.uint8([things.annToMask(each) for each in objects])
        expected = {
            "__key__": f"{id_:012}",
            "image_id": id_,
            "captions": [each["caption"] for each in texts if each["image_id"] == id_],
            "instance_category": np.int64([each["category_id"] for each in objects]),
            "instance_crowd": np.array([each["iscrowd"] for each in objects], bool),
            "instance_area": np.float32([each["area"] for each in objects]),
            "instance_has_mask": np.ones(len(objects), bool),
            "instance_keypoints": np.float32(points).reshape(-1, 17, 3),
            "instance_mask": masks.reshape(-1, listed["height"], listed["width"], 1),
        }
        assert_same(sample, expected)


def test_every_coco_recipe_runs_on_the_real_sample(real_coco, tmp_path):
    stores = {}
    for name in (name for name in recipes.names() if name.startswith(("coco/", "coco20k/"))):
        recipe = recipes.get(name)
        path = stores.get(repr(recipe.operators))
        if path is None:
            path = stores[repr(recipe.operators)] = tmp_path / str(len(stores))
            ocl_ops.write(recipe.apply(ocl_ops.read(real_coco)), path)
        batch = next(iter(recipe.stream(path, batch_size=2)))
        assert batch["image"].shape[:2] == (2, 3)
        assert all(batch[field].any() for field in recipe.fields), name


def test_stuff_merges_with_things_and_empty_images_batch(tmp_path):
    images = [image(id_, f"{id_}.jpg") for id_ in range(1, 6)]
    for each in images[:4]:
        put(tmp_path / "val" / each["file_name"])
    halves = [(92, [300, 300]), (183, [0, 300, 300])]
    stuff = [thing(category_id=c, segmentation={"size": [H, W], "counts": n}) for c, n in halves]
    names = [{"id": 92, "name": "banner"}, {"id": 183, "name": "other"}]
    save(tmp_path / "annotations/stuff_val.json", stuff, images, names)
    save(tmp_path / "annotations/instances_val.json", [thing(), thing(image_id=9)], images)
    operators = [
        ops.InstanceMasksToDenseMasks(),
        ops.InstanceMasksToDenseMasks("stuff_mask", "stuff_category"),
        ops.MergeCocoThingsAndStuff("merged"),
    ]
    ds = ocl_ops.apply(ocl_ops.read_coco(f"file://{tmp_path}"), operators)
    store = ocl_ops.write(ds, tmp_path / "store")

    assert store.class_names == {1: "cat"}
    assert store.report["repairs"] == {"annotation of an image that is not listed, dropped": 1}
    assert [bad["file"] for bad in store.report["set_aside"]] == [str(tmp_path / "val/5.jpg")]
    expected = BLOCK.copy()
    expected[:, W // 2 :] = 92
    assert_same(by_key(tmp_path / "store")["1"]["merged"].max(axis=0), expected)
    full, empty = sorted(ocl_ops.Stream(store, batch_size=2), key=lambda b: "1" not in b["__key__"])
    assert empty.keys() == full.keys()
    assert (empty["instance_mask"].shape, empty["instance_bbox"].shape) == ((2, 0, H, W), (2, 0, 4))


def test_the_pipeline_needs_no_arguments(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[1] / "pipelines" / "coco.py"
    assert script.stat().st_mode & 0o100
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script))["main"]()
    assert "Streamed 192 images" in capsys.readouterr().out
    assert (tmp_path / "output" / "coco-synthetic-batch.png").exists()
