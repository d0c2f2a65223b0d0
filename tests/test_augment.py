"""The renderer under each augmentation, against torchvision v2."""

from random import Random

import numpy as np
import pytest
import torch
from helpers import photo
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from ocl_ops import OclOpsError, augment
from ocl_ops.augment import Geometry, View
from ocl_ops.augment.planning import plan_transform
from ocl_ops.fields.kinds import NAMED
from ocl_ops.fields.validation import validate_and_encode
from ocl_ops.render.renderer import Renderer
from ocl_ops.transforms import Interpolation
from ocl_ops.transforms.base import INTERPOLATIONS


def render(sample, geometry, **kinds):
    sample, kinds = validate_and_encode(
        {"__key__": "a"} | sample, {n: NAMED[k] for n, k in kinds.items()}
    )
    return {
        name: value[0]
        for name, value in Renderer(kinds, list(kinds))([View(geometry)], [sample]).finish().items()
    }


def resize_exactly(mask, size):
    """Nearest-exact in integers, where torch's floats would round ties either way."""
    for axis, length in zip((-2, -1), size, strict=True):
        mask = mask.index_select(
            axis, (2 * torch.arange(length) + 1) * mask.shape[axis] // (2 * length)
        )
    return mask


sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))
steps = st.one_of(
    st.tuples(st.just("crop"), st.integers(-8, 20), st.integers(-8, 20), sizes),
    st.tuples(st.just("flip"), st.booleans()),
    st.tuples(st.just("resize"), sizes, st.sampled_from(["bilinear", "bicubic"]), st.booleans()),
)


@settings(max_examples=300)
@given(sizes, st.lists(steps, max_size=5))
def test_any_chain_moves_image_masks_and_boxes_as_torchvision_does(size, chain):
    rng = np.random.default_rng(0)
    pixels, ids = photo(*size), rng.integers(0, 3, (2, *size), np.uint8)
    corners = np.sort(rng.uniform(0, size[::-1], (5, 2, 2)), axis=1).reshape(5, 4)
    image, masks = torch.from_numpy(pixels).permute(2, 0, 1), torch.from_numpy(ids)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
    geometry = Geometry.identity(size)
    for name, *arguments in chain:
        if name == "crop":
            top, left, (h, w) = arguments
            geometry = geometry.crop(top, left, (h, w))
            # Padded first: torchvision's crop mis-sizes a window that misses the image.
            image, masks, boxes = (
                F.crop(F.pad(x, [80]), top + 80, left + 80, h, w) for x in (image, masks, boxes)
            )
        elif name == "flip":
            geometry = geometry.flip(vertical=arguments[0])
            image, masks, boxes = map(F.vflip if arguments[0] else F.hflip, (image, masks, boxes))
        else:
            target, mode, antialias = arguments
            geometry = geometry.resize(target, Interpolation(mode, antialias))
            image = (
                F.resize(image.double(), target, mode, antialias=antialias).clamp(0, 255).round()
            )
            masks, boxes = resize_exactly(masks, target), F.resize(boxes, target)

    sample = {"image": pixels, "planes": ids, "depth": ids.transpose(1, 2, 0), "boxes": corners}
    out = render(sample, geometry, planes="masks", depth="dense", boxes="boxes")
    assert np.abs(out["image"] - image.double().numpy()).max() <= 2
    np.testing.assert_array_equal(out["planes"], masks)
    np.testing.assert_array_equal(out["depth"], masks)
    showing = ((boxes[:, 2:] - boxes[:, :2]) > 1e-6).all(dim=1)
    np.testing.assert_allclose(out["boxes"][showing], boxes[showing], atol=0.01)


PAIRS = [
    *[
        (augment.Resize(size, interpolation=mode), v2.Resize(size, interpolation=mode))
        for size in (17, [23], 101, (30, 91))
        for mode in INTERPOLATIONS
    ],
    (augment.Resize(30, max_size=40), v2.Resize(30, max_size=40)),
    (augment.Resize(None, max_size=45), v2.Resize(None, max_size=45)),
    (augment.Resize(20, interpolation=InterpolationMode.BICUBIC), v2.Resize(20, "bicubic")),
    *[(augment.CenterCrop(size), v2.CenterCrop(size)) for size in (20, 21, 22, 23, (51, 71), 91)],
    (augment.RandomFlip(1), v2.RandomHorizontalFlip(1)),
    (augment.RandomFlip(0), v2.RandomHorizontalFlip(0)),
    (augment.RandomFlip(1, vertical=True), v2.RandomVerticalFlip(1)),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=[repr(pair[0]) for pair in PAIRS])
@pytest.mark.parametrize("size", [(37, 79), (79, 43)])
def test_fixed_steps_equal_torchvisions(ours, theirs, size):
    pixels, box = photo(*size), np.array([[15.5, 12, 35, 36.25]])
    out = render({"image": pixels, "instance_bbox": box}, plan_transform([ours], size, ""))
    image, boxes = theirs(
        tv_tensors.Image(pixels.transpose(2, 0, 1)),
        tv_tensors.BoundingBoxes(box, format="XYXY", canvas_size=size),
    )
    assert out["image"].shape == image.shape
    assert np.abs(out["image"] - image.double().numpy()).mean() < 0.6
    np.testing.assert_allclose(out["instance_bbox"], boxes, atol=0.01)


def test_random_crop_reaches_the_same_windows_as_torchvision():
    pixels = np.arange(1, 61, dtype=np.uint8).reshape(4, 5, 3)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    torch.manual_seed(0)
    for options in (
        {"size": 3},
        {"size": 4, "padding": (1, 0)},
        {"size": 6, "pad_if_needed": True},
    ):
        step = augment.RandomCrop(**options)
        ours = (
            render({"image": pixels}, plan_transform([step], (4, 5), str(n))) for n in range(150)
        )
        theirs = (v2.RandomCrop(**options)(tensor).numpy() for _ in range(150))
        assert {each["image"].tobytes() for each in ours} == {each.tobytes() for each in theirs}


@pytest.mark.parametrize("size", [(375, 500), (20, 900), (900, 20)])
def test_random_resized_crop_draws_like_torchvision(size):
    torch.manual_seed(0)
    rng, step, image = Random(0), augment.RandomResizedCrop(32), torch.empty(3, *size)
    ours = [(y, x, *window) for y, x, window in (step.window(size, rng) for _ in range(3000))]
    theirs = [list(v2.RandomResizedCrop(32).make_params([image]).values()) for _ in range(3000)]
    quartiles = [np.percentile(draws, [25, 50, 75], axis=0) for draws in (ours, theirs)]
    np.testing.assert_allclose(*quartiles, atol=0.025 * max(size), rtol=0)
    assert step(Geometry.identity(size), rng).size == (32, 32)


@pytest.mark.parametrize("with_boxes", [True, False])
def test_a_crop_drops_an_object_from_every_instance_field(with_boxes):
    masks = np.zeros((3, 10, 20, 1), np.uint8)
    masks[0, :, :4], masks[1, :, 8:14], masks[2, :, 16:] = 1, 1, 1
    sample = {
        "image": photo(10, 20),
        "instance_mask": masks,
        "instance_category": [5, 6, 7],
        "instance_name": ["a", "b", "c"],
        "instance_bbox": [[0, 0, 4, 10], [8, 0, 14, 10], [16, 0, 20, 10]] if with_boxes else None,
    }
    out = render(sample, Geometry.identity((10, 20)).crop(0, 4, (10, 14)))
    assert (out["instance_category"].tolist(), out["instance_name"]) == ([6, 7], ["b", "c"])
    np.testing.assert_array_equal(out["instance_mask"], masks[1:, :, 4:18, 0])
    assert not with_boxes or out["instance_bbox"].tolist() == [[4, 0, 10, 10], [12, 0, 14, 10]]


def test_boxes_stay_on_their_pixels_when_a_centre_crop_pads_unevenly():
    # Here torchvision's boxes are a pixel off its own image, so it is no reference.
    sample = {"image": np.full((2, 2, 3), 9, np.uint8), "instance_bbox": [[0, 0, 2, 2]]}
    out = render(sample, plan_transform([augment.CenterCrop((2, 5))], (2, 2), ""))
    assert out["image"][0, 0].tolist() == [0, 9, 9, 0, 0]
    assert out["instance_bbox"].tolist() == [[1, 0, 3, 2]]


def test_padding_that_a_crop_adds_is_ignored_in_the_class_map():
    sample = {"image": photo(2, 2), "class_map": np.zeros((2, 2, 1), np.uint8)}
    out = render(sample, plan_transform([augment.CenterCrop((2, 4))], (2, 2), ""))
    assert out["class_map"].tolist() == [[255, 0, 0, 255]] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: augment.Resize(0),
        lambda: augment.Resize(2.5),
        lambda: augment.Resize(None),
        lambda: augment.Resize(50, max_size=50),
        lambda: augment.Resize((5, 5), max_size=50),
        lambda: augment.Resize(5, interpolation="cubic"),
        lambda: augment.CenterCrop((1, 2, 3)),
        lambda: augment.RandomCrop(5, padding=-1),
        lambda: augment.RandomResizedCrop(5, scale=(1, 0.5)),
        lambda: augment.RandomFlip(2),
    ],
)
def test_bad_settings_fail_at_once(make):
    with pytest.raises(OclOpsError):
        make()
