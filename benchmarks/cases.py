"""A generated scene, and for every operator a call on it with the matching plain NumPy."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import reference as ref
import torch
from PIL import Image, ImageDraw

from ocl_ops import ops

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
SIDE = 64  # A power of two, so that torch resizes to it without rounding error.


@dataclass
class Scene:
    """Overlapping ellipses, with void outlines as in VOC. `frames` is 0 for a still image."""

    height: int
    width: int
    count: int
    frames: int = 0
    seed: int = 0

    def _draw(self, seed):
        rng, picture = random.Random(seed), Image.new("L", (self.width, self.height))
        for number in range(1, self.count + 1):
            x, y = rng.random() * self.width, rng.random() * self.height
            w, h = (side * rng.uniform(0.2, 0.6) / self.count**0.5 for side in picture.size)
            ImageDraw.Draw(picture).ellipse(
                (x - w, y - h, x + w, y + h), number, 255, self.width // 200
            )
        return np.array(picture)[..., None]

    @cached_property
    def clip_ids(self):
        """(T,H,W,1), with one frame for a still image."""
        return np.stack([self._draw(f"{self.seed}/{t}") for t in range(self.frames or 1)])

    @cached_property
    def clip(self):
        return np.random.default_rng(self.seed).integers(
            0, 256, (*self.clip_ids.shape[:3], 3), np.uint8
        )

    @cached_property
    def clip_planes(self):
        """(T,K+1,H,W,1), with the background first."""
        return ref.one_hot(np.where(self.clip_ids == 255, 0, self.clip_ids), False, self.count)

    @cached_property
    def categories(self):
        return np.random.default_rng(self.seed).integers(1, 21, self.count)

    @cached_property
    def boxes(self):
        rng = np.random.default_rng(self.seed)
        return np.sort(rng.uniform(0, min(self.height, self.width), (self.count, 4))).astype(
            np.float32
        )

    def still(self, **fields):
        return {"__key__": "7", "image": self.clip[0]} | fields

    def video(self, **fields):
        return {"__key__": "7", "image": self.clip, "mask": self.clip_planes} | fields

    def whole(self, clip):
        """What an operator that takes any leading axes gets: the clip, or its only frame."""
        return clip if self.frames else clip[0]

    @property
    def masks(self):
        return self.clip_planes[0, 1:]

    @property
    def dense(self):
        return self.masks * self.categories.astype(np.uint8)[:, None, None, None]

    def class_map(self, background=0, step=1):
        table = np.array(
            [background, *self.categories * step, *[255] * (255 - self.count)], np.uint8
        )
        return table[self.clip_ids[0]]

    def tensor(self, array):
        return torch.from_numpy(np.ascontiguousarray(array))


@dataclass
class Case:
    """`given` is a sample or, for an operator on one field, that field.

    `kinds` says what `apply` needs to be told, with "x" standing for the one field.
    """

    operator: Any
    given: Callable[[], Any]
    reference: Callable[[Any], Any]
    kinds: dict[str, str] = field(default_factory=dict)

    @property
    def name(self):
        return getattr(self.operator, "__name__", type(self.operator).__name__)


def cases(s: Scene) -> list[Case]:
    return [*_mask_cases(s), *_image_cases(s), *_box_cases(s), *_sample_cases(s)]


def _mask_cases(s):
    masks, planes = {"x": "masks"}, lambda: s.whole(s.clip_planes)
    dense = {"instance_mask": "class_masks", "stuff_mask": "class_masks"}
    stuff = lambda: ref.expand(np.where((m := s.class_map(183, 9)) == 255, 0, m)[None])  # noqa: E731
    voc = {"segmentation-instance": "masks", "segmentation-class": "label_map"}
    return [
        Case(ops.CompressMask(), lambda: s.clip_planes[..., 0], ref.compress, masks),
        Case(
            ops.CompressedMaskToTensor(),
            lambda: ref.compress(s.clip_planes[..., 0]),
            ref.decompress,
            {"x": "plain"},
        ),
        Case(ops.BinaryMask(), planes, lambda x: (x > 0).astype(np.float32), masks),
        Case(ops.MaskToTensor(), planes, lambda x: (x[..., 0] > 0).astype(np.float32), masks),
        Case(ops.DenseMaskToTensor(), lambda: s.dense, lambda x: x[..., 0].astype(np.uint8), masks),
        Case(ops.LargestPlaneMask(), planes, lambda x: ref.largest_plane(x)[..., None], masks),
        Case(ops.MultiMaskToTensor(), planes, ref.largest_plane, masks),
        Case(
            ops.IntegerToOneHotMask(), lambda: s.whole(s.clip_ids), ref.one_hot, {"x": "label_map"}
        ),
        Case(
            ops.CheckFormat(planes().shape[-4:], True),
            lambda: s.clip_planes[0],
            ref.check_one_hot,
            masks,
        ),
        Case(ops.expand_dense_mask, lambda: s.class_map()[None], ref.expand, masks),
        Case(
            ops.ConvertToCocoSuperclasses(),
            lambda: s.dense * 9,
            ref.superclasses,
            {"x": "class_masks"},
        ),
        Case(
            ops.ResizeNearestExact((SIDE, SIDE)),
            lambda: s.tensor(planes()[..., 0]),
            lambda x: ref.resize(x, (SIDE, SIDE)),
            masks,
        ),
        Case(
            ops.VOCInstanceMasksToDenseMasks(),
            lambda: s.still(**dict(zip(voc, (s.masks, s.class_map()), strict=True))),
            ref.voc_dense,
            voc,
        ),
        Case(
            ops.InstanceMasksToDenseMasks(),
            lambda: s.still(instance_mask=s.masks, instance_category=s.categories),
            ref.to_dense,
        ),
        Case(
            ops.AddSegmentationMaskFromInstanceMask(),
            lambda: s.still(instance_mask=s.dense),
            ref.add_segmentation,
            dense,
        ),
        Case(
            ops.MergeCocoThingsAndStuff("merged", include_crowd=True),
            lambda: s.still(instance_mask=s.dense[:, ::-1].copy(), stuff_mask=stuff()),
            lambda x: x | {"merged": ref.merge(x["instance_mask"], x["stuff_mask"], True)},
            dense,
        ),
        Case(
            ops.ConvertCocoStuff164kMasks("segmentation_mask", drop_stuff=True),
            lambda: s.still(stuffthings_mask=s.class_map(step=9).repeat(3, axis=2)),
            lambda x: ref.stuff_164k(x, True),
        ),
        Case(
            ops.AddEmptyMasks("m"),
            s.still,
            lambda x: x | {"m": np.zeros((1, *x["image"].shape[:2], 1), np.uint8)},
        ),
    ]


def _image_cases(s):
    floats, dense = lambda: s.tensor(ref.video(s.clip)), {"x": "dense"}
    mean, std = ref.per_channel(MEAN), ref.per_channel(STD)

    def crop(pair):
        image, masks, window = ref.joint_crop(torch.from_numpy(pair[0]), pair[1]["m"][..., 0], SIDE)
        return image, {"m": masks}, window

    return [
        Case(ops.VideoToTensor(), lambda: s.clip, ref.video, {"x": "image"}),
        Case(
            ops.FlowToTensor(),
            lambda: s.whole(s.clip)[..., :2].astype(np.uint16),
            lambda x: np.moveaxis(x.astype(np.float32), -1, -3),
            dense,
        ),
        Case(ops.ToSingleFrameVideo(), lambda: floats()[0], lambda x: x[None], dense),
        Case(ops.NormalizeVideo(MEAN, STD), floats, lambda x: (x - mean) / std, dense),
        Case(ops.Denormalize(MEAN, STD), floats, lambda x: x * std + mean, dense),
        Case(ops.OrigCenterCrop(), floats, ref.centre_square, dense),
        Case(
            ops.JointRandomResizedCropwithParameters(SIDE),
            lambda: (floats()[0], {"m": s.dense}),
            crop,
        ),
        Case(
            ops.MultiCrop(SIDE, mask_keys=["mask"]),
            lambda: s.still(mask=s.dense),
            lambda x: ref.multi_crop(x, SIDE),
            {"mask": "masks"},
        ),
        Case(ops.FlattenImage(), s.still, lambda x: x | {"image_flat": x["image"].reshape(-1)}),
        Case(
            ops.AddImageSize(),
            s.still,
            lambda x: x | {"image_size": np.array(x["image"].shape[:2])},
        ),
        Case(ops.CheckShape("image", (None, None, 3)), s.still, dict),
    ]


def _box_cases(s):
    def boxed(scale=1):
        return lambda: s.still(instance_bbox=s.boxes / np.float32(scale))

    sides, targets = np.float32([s.width, s.height] * 2), ("box", "cls", "id")
    return [
        Case(
            ops.AddEmptyBboxes("b"), s.still, lambda x: x | {"b": np.full((1, 4), -1, np.float32)}
        ),
        Case(
            ops.AddInstanceBoxes(),
            lambda: s.still(instance_mask=s.masks),
            lambda x: x | {"instance_bbox": ref.bounds(x["instance_mask"])},
        ),
        Case(
            ops.DropCrowds(),
            lambda: s.still(instance_mask=s.masks, instance_crowd=np.arange(len(s.masks)) % 3 == 1),
            lambda x: x | {n: x[n][~x["instance_crowd"]] for n in x if n.startswith("instance_")},
        ),
        Case(
            ops.CanonicalizeBboxes(),
            boxed(),
            lambda x: x | {"instance_bbox": ref.corners(x["instance_bbox"])},
        ),
        Case(
            ops.RescaleBboxes(),
            boxed(s.width),
            lambda x: x | {"instance_bbox": x["instance_bbox"] * sides},
        ),
        Case(
            ops.ConvertBoxes("xyxy", "cxcywh_unit", target_key="unit"),
            boxed(),
            lambda x: x | {"unit": ref.unit_centres(x["instance_bbox"], s.height, s.width)},
        ),
        Case(
            ops.AddBBoxFromInstanceMasks("mask", "__key__", *targets),
            s.video,
            lambda x: x | dict(zip(targets, ref.boxes_from_masks(x["mask"]), strict=True)),
            {"mask": "masks"},
        ),
    ]


def _sample_cases(s):
    both, kinds, length = ("image", "mask"), {"mask": "masks"}, s.frames or 1
    chunk, window = min(length, 6), (s.width + 2, (s.height + 2) // (2 - s.height % 2))
    return [
        Case(
            ops.DropEntries("n"),
            lambda: s.still(n=1),
            lambda x: {k: v for k, v in x.items() if k != "n"},
        ),
        Case(
            ops.KeepEntries("image"),
            lambda: s.still(n=1),
            lambda x: {k: x[k] for k in ("__key__", "image")},
        ),
        Case(
            ops.RenameFields({"image": "y"}),
            s.still,
            lambda x: {"y" if k == "image" else k: v for k, v in x.items()},
        ),
        Case(ops.DuplicateFields({"image": "y"}), s.still, lambda x: x | {"y": x["image"]}),
        Case(
            ops.SimpleTransform({"n": abs}), lambda: s.still(n=-1), lambda x: x | {"n": abs(x["n"])}
        ),
        Case(
            ops.Map(ops.DropEntries("n")),
            lambda: s.still(n=1),
            lambda x: {k: v for k, v in x.items() if k != "n"},
        ),
        Case(
            ops.Filter(ops.IsElementOfList(["7"]), ["__key__"]),
            s.still,
            lambda x: x if x["__key__"] in {"7"} else None,
        ),
        Case(
            ops.OneHotLabel(5),
            lambda: s.still(label=3),
            lambda x: x | {"label_one_hot": np.eye(5, dtype=np.float32)[x["label"]]},
        ),
        Case(
            ops.RandomSample(),
            lambda: s.clip_planes,
            lambda x: x[random.randrange(len(x))],
            {"x": "masks"},
        ),
        Case(
            ops.SampleFramesUsingIndices(both, "at"),
            lambda: s.video(at=np.array([length - 1, 0, 0])),
            lambda x: x | {name: x[name][x["at"]] for name in both},
            kinds,
        ),
        Case(
            ops.MaskInstances(["mask"], ["8"]),
            s.video,
            lambda x: x | {"mask": np.full(x["mask"].shape, np.nan, np.float32)},
            kinds,
        ),
        Case(
            ops.SampleSlices(chunk, both, seed=5),
            s.video,
            lambda x: ref.slices(x, chunk, both, 5),
            kinds,
        ),
        Case(
            ops.SplitConsecutive(chunk, both), s.video, lambda x: ref.chunks(x, chunk, both), kinds
        ),
        Case(
            ops.SampleConsecutive(chunk, both),
            s.video,
            lambda x: random.choice(ref.chunks(x, chunk, both)),
            kinds,
        ),
        Case(
            ops.SpatialSlidingWindow(window, window, (1, 1, 1, 1), ["image"]),
            s.still,
            lambda x: ref.windows(x, *window, 1),
        ),
    ]


def call(operator, given):
    return operator(*given) if isinstance(given, tuple) else operator(given)


def as_numpy(value):
    """The same structure, with arrays for tensors."""
    if isinstance(value, dict):
        return {name: as_numpy(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(as_numpy, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value


def seeded(function, *arguments):
    random.seed(0)
    torch.default_generator.manual_seed(0)
    return function(*arguments)


def assert_close(actual, expected):
    """Equal in structure, dtype and shape; equal in value, but for rounding in floats."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, np.ndarray | torch.Tensor):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if not np.array_equal(actual, expected, equal_nan=True):
            assert expected.dtype.kind == "f"
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    else:
        assert actual == expected
