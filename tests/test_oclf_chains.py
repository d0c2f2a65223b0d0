"""OCLF's chains as its YAML writes them: called on a sample, and as `apply` runs them."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from cases import Scene
from helpers import photo, write_applied
from torchvision import transforms as T

from ocl_ops import OclOpsError, Stream, ops, samples
from ocl_ops.fields.kinds import CANONICAL
from ocl_ops.ops.base import as_samples
from ocl_ops.ops.chain import seed_generators

IN = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF, FLIP = T.Normalize([0.5] * 3, [0.5] * 3), T.RandomHorizontalFlip()
MASKS = ["instance_mask", "segmentation_mask"]
WHOLE = [ops.DenseMaskToTensor()]


def cubic(size):
    resize = T.Resize(size, T.InterpolationMode.BICUBIC)
    return [T.ToTensor(), resize, partial(torch.clamp, min=0, max=1)]


def linear(size):
    return [T.ToTensor(), T.Resize(size)]


def at(size):
    return [*WHOLE, ops.ResizeNearestExact(size), T.CenterCrop(size)]


def each(image=None, masks=None, names=MASKS, **others):
    steps = {"image": image} | dict.fromkeys(names if masks else (), masks) | others
    return ops.SimpleTransform({name: T.Compose(own) for name, own in steps.items() if own})


def shard_sample(dataset):
    """The fields of one of OCLF's shards."""
    scene, clip = Scene(61, 83, 3, seed=1), Scene(32, 32, 10, frames=12, seed=2)
    fields = {
        "coco": {
            "instance_mask": scene.masks,
            "instance_category": scene.categories,
            "instance_bbox": np.float32([[2, 3, 20, 30]] * 3),
        },
        "stuff": {"stuffthings_mask": scene.class_map(100, 7).repeat(3, axis=2)},
        "voc": {
            "segmentation-instance": (scene.masks * np.uint8([1, 2, 3])[:, None, None, None]).max(
                0
            ),
            "segmentation-class": scene.masks.max(0) * np.uint8(7),
            "objects.bbox": np.float32([[0.1, 0.2, 0.5, 0.9]] * 3),
        },
        "movi": {
            "video": clip.clip,
            "segmentations": clip.clip_ids,
            "backward_flow": clip.clip[..., :2].astype(np.uint16),
        },
        "clevr": {
            "image": photo(240, 320),
            "mask": Scene(240, 320, 10, seed=3).clip_planes[0] * 255,
            "visibility": np.float32(np.arange(11) < 5),
        },
        "cater": {"image": clip.clip, "mask": clip.clip_planes * 255},
    }[dataset]
    return {"__key__": "7"} | ({} if dataset == "movi" else {"image": photo(61, 83)}) | fields


DENSE = [ops.AddSegmentationMaskFromInstanceMask(), ops.AddEmptyMasks(MASKS)]
COCO = [ops.InstanceMasksToDenseMasks(), *DENSE, ops.DropEntries("instance_category")]
VOC = [
    ops.SimpleTransform({"segmentation-instance": ops.IntegerToOneHotMask()}),
    ops.VOCInstanceMasksToDenseMasks(),
    ops.RenameFields({"segmentation-instance": "instance_mask"}),
    *DENSE,
    ops.DropEntries("instance_category"),
]
COCO_BOXES = [ops.CanonicalizeBboxes(), ops.AddEmptyBboxes()]
VOC_BOXES = [
    ops.RenameFields({"objects.bbox": "instance_bbox"}),
    ops.CanonicalizeBboxes(format="yxyx"),
    ops.RescaleBboxes(),
    ops.AddEmptyBboxes(),
]
SQUASHED, CENTRED = [*cubic((224, 224)), IN], [*cubic(224), T.CenterCrop(224), IN]
STUFF_MASKS, NO_MAP = [MASKS[1], "ignore_mask"], ops.DropEntries("stuffthings_mask")
STUFF = [ops.ConvertCocoStuff164kMasks(MASKS[1]), NO_MAP]
MOVI = [
    ops.RenameFields({"video": "image", "segmentations": "mask"}),
    ops.SimpleTransform({"mask": ops.IntegerToOneHotMask(False, max_instances=10)}),
]
ONE_HOT = [ops.MultiMaskToTensor(), ops.ResizeNearestExact(128)]
CHECKED = [*ONE_HOT, ops.CheckFormat((11, 128, 128), one_hot=True)]
FLOW = {"backward_flow": [ops.FlowToTensor(), T.Resize(128)]}
CLEVR = [T.ToTensor(), T.CenterCrop(192), T.Resize(128), HALF]
CLEVR_MASK = [ops.MaskToTensor(), T.CenterCrop(192), ops.ResizeNearestExact(128)]
SMALL = [*linear(128), HALF]

TRAINING = {
    "dinosaur": [*cubic(224), T.CenterCrop(224), FLIP, IN],
    "randcrop": [*cubic(224), T.RandomCrop(224), FLIP, IN],
    "origres": [*cubic((224, 224)), FLIP, IN],
    "vit": [*cubic(224), T.RandomCrop(224), FLIP, HALF],
    "slot-attention": [*linear(128), T.RandomCrop(128), FLIP, HALF],
    "slate": [*linear(128), T.CenterCrop(128), FLIP, HALF],
}
EVALUATION = {
    "dinosaur": each(CENTRED, at(224)),
    "origres": each(SQUASHED, [*WHOLE, ops.ResizeNearestExact((224, 224))]),
    "vit": each([*cubic(224), T.CenterCrop(224), HALF], at(224)),
    "slot-attention": each([*linear(128), T.CenterCrop(128), HALF], at(128)),
}
CHAINS = {
    **{f"{d}/{n}/train": [each(steps)] for d in ("coco", "voc") for n, steps in TRAINING.items()},
    **{f"coco/{name}/eval": [*COCO, step] for name, step in EVALUATION.items()},
    **{f"voc/{name}/eval": [*VOC, step] for name, step in EVALUATION.items()},
    "coco/benchmark": [*COCO, *COCO_BOXES, each(SQUASHED, WHOLE)],
    "coco/benchmark-ccrop": [*COCO, *COCO_BOXES, each(CENTRED, at(320))],
    "voc/benchmark": [*VOC, *VOC_BOXES, each(SQUASHED, WHOLE, [*MASKS, "ignore_mask"])],
    "voc/benchmark-boxes": [ops.AddImageSize(), *VOC_BOXES, each(SQUASHED)],
    "stuff/164k": [*STUFF, each(CENTRED, at(320), STUFF_MASKS)],
    "stuff/27": [
        *STUFF,
        ops.SimpleTransform({MASKS[1]: ops.ConvertToCocoSuperclasses()}),
        each(CENTRED, at(320), STUFF_MASKS),
    ],
    "stuff/things": [
        ops.ConvertCocoStuff164kMasks(MASKS[1], drop_stuff=True),
        NO_MAP,
        each(CENTRED, WHOLE, STUFF_MASKS),
    ],
    "movi/video": MOVI,
    "movi/train": [MOVI[0], ops.SampleSlices(2, ["image"]), each([*cubic(224), IN])],
    "movi/eval": [*MOVI, ops.SampleSlices(-1, ["image", "mask"]), each(SMALL, mask=ONE_HOT)],
    "movi/benchmark": [*MOVI, ops.SampleSlices(2, ["image", "mask"]), each(SMALL, mask=CHECKED)],
    "movi/flow": [MOVI[0], ops.SampleSlices(2, ["image", *FLOW]), each(SMALL, **FLOW)],
    "clevr/train": [ops.Filter(lambda visible: visible.sum() < 7, ["visibility"]), each(CLEVR)],
    "clevr/eval": [each(CLEVR, mask=CLEVR_MASK)],
    "cater/image": [ops.SampleSlices(3, ["image", "mask"]), each(SMALL, mask=ONE_HOT)],
    "cater/video/train": [ops.SampleConsecutive(6, ["image"]), each([ops.VideoToTensor()])],
    "cater/video/eval": [each([ops.VideoToTensor()], mask=ONE_HOT[:1])],
}
# What a reader of these shards says of their fields.
KINDS = {
    "segmentation-instance": "label_map",
    "segmentation-class": "label_map",
    "segmentations": "label_map",
    "video": "image",
    "mask": "masks",
    "backward_flow": "flow",
}


def called(chain, sample):
    results = [sample]
    for step, operator in enumerate(chain):
        given, results = results, []
        for one in given:
            seed_generators(0, step, one["__key__"])
            results += as_samples(operator(one))
    return results


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gives_the_same_in_apply_after_at_most_the_one_change_that_is_named(name, tmp_path):
    chain, sample = CHAINS[name], shard_sample(name.split("/")[0])
    expected, renamed = called(chain, sample), {}
    kinds = {field: kind for field, kind in KINDS.items() if field in sample}
    if "instance_bbox" in sample:  # The reader converts them, and says from what.
        sample["instance_bbox"] = ops.convert_boxes(sample["instance_bbox"], "xywh", "xyxy")
        known = {"instance_bbox": CANONICAL["instance_bbox"].updated(converted_from="xywh")}
        kinds |= known
    try:
        store = write_applied([sample], chain, tmp_path, kinds)
    except OclOpsError as error:
        change = eval(re.fullmatch(r".* end the chain with (ops\..*)\.", str(error))[1])
        store, renamed = write_applied([sample], [*chain, change], tmp_path, kinds), change.mapping
    assert bool(renamed) == (name.startswith("coco") or name.startswith("voc/benchmark"))

    stored = {one["__key__"]: one for one in samples(store)}
    assert stored.keys() == {one["__key__"] for one in expected}
    for one in expected:
        own = stored[one["__key__"]]
        for field in one.keys() - {"__key__", "image", "instance_bbox"}:
            value = np.squeeze(own[renamed.get(field, field)])
            np.testing.assert_array_equal(value, np.squeeze(np.asarray(one[field])), field)
        if "benchmark" in name and "instance_bbox" in one:
            np.testing.assert_allclose(own["original_instance_bbox"], one["instance_bbox"])
            assert store.kinds["original_instance_bbox"].detached
    if torch.is_tensor(expected[0]["image"]):
        images = {one["__key__"]: one["image"] for one in expected}
        for batch in Stream(store, batch_size=1, fields=["image"]):
            assert torch.equal(batch["image"][0], images[batch["__key__"][0]])
