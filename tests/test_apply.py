import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import torch
from helpers import assert_same, by_key, photo
from torchvision.transforms import v2

import ocl_ops
from ocl_ops import OclOpsError, augment, ops
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.fields.kinds import parse_kinds
from ocl_ops.fields.validation import expand, validate_and_encode
from ocl_ops.ops.chain import Chain

DENSE = [ops.InstanceMasksToDenseMasks(), ops.AddSegmentationMaskFromInstanceMask()]


def sample():
    masks = np.zeros((2, 6, 8, 1), np.uint8)
    masks[0, :2], masks[1, 3:, :4] = 1, 1
    return {
        "__key__": "k",
        "image": photo(6, 8),
        "instance_mask": masks,
        "instance_category": np.array([3, 9]),
        "class_map": masks[0] * 3 + masks[1] * 9,
    }


def run(*operators, given=None, **kinds):
    """The chain as a task runs it, without Ray."""
    results = Chain(operators, parse_kinds(kinds))(*validate_and_encode(given or sample(), {}))
    return [(expand(result), kinds) for result, kinds in results]


def test_a_chain_on_ray_equals_direct_calls_and_keeps_the_jpegs(
    cluster, store, synthetic, tmp_path
):
    def count_objects(sample):
        assert type(sample) is dict
        assert all(type(sample[name]) is np.ndarray for name in ("image", "instance_mask"))
        return {**sample, "objects": len(sample["instance_bbox"]), "image": sample["image"].copy()}

    chain = [
        *DENSE,
        count_objects,
        ops.AddImageSize(),
        ops.AddEmptyMasks(["instance_mask", "extra"]),
    ]
    ocl_ops.write(ocl_ops.apply(ocl_ops.read(store), chain), tmp_path)
    expected = by_key(store)
    for operator in chain:
        expected = {key: operator(each) for key, each in expected.items()}
    assert_same(by_key(tmp_path), expected)
    for row in pq.read_table(tmp_path, columns=["__key__", "image"]).to_pylist():
        assert (
            row["image"]["data"]
            == (synthetic / "JPEGImages" / f"{row['__key__']}.jpg").read_bytes()
        )

    [batch] = ocl_ops.Stream(
        tmp_path, batch_size=60, augment=[augment.Resize((20, 30)), augment.RandomFlip()]
    )
    assert torch.equal(batch["segmentation_mask"].amax(dim=1), batch["instance_mask"].amax(dim=1))
    assert batch["image_size"].unique(dim=0).tolist() == [[20, 30]]


def test_an_image_changed_in_place_is_stored_exactly(cluster, store, tmp_path):
    def blacken(sample):
        sample["image"][0, 0] = 0
        return sample

    ocl_ops.write(ocl_ops.apply(ocl_ops.read(store), blacken), tmp_path)
    assert_same(by_key(tmp_path), {key: blacken(each) for key, each in by_key(store).items()})


def test_a_dataset_of_the_users_own_arrays(cluster):
    items = [sample(), sample() | {"__key__": "other", "extra": 2.5}]
    items.append(
        {
            "__key__": "small",
            "image": photo(3, 4),
            "instance_mask": np.ones((1, 3, 4, 1), np.uint8),
            "instance_category": np.array([1]),
            "class_map": np.ones((3, 4, 1), np.uint8),
        }
    )
    result = by_key(ocl_ops.apply(ray.data.from_items(items, override_num_blocks=1), DENSE))
    assert_same(result, {each["__key__"]: DENSE[1](DENSE[0](each)) for each in items})


def test_an_operators_exception_names_it_and_the_sample(cluster, store):
    def fragile(sample):
        return {"x": 1 / (sample["__key__"] != "000007")}

    with pytest.raises(OclOpsError) as caught:
        by_key(ocl_ops.apply(ocl_ops.read(store), fragile))
    assert (
        str(caught.value)
        == "fragile failed on sample '000007': ZeroDivisionError: division by zero"
    )
    assert "in fragile" in caught.value.__notes__[0]


def test_random_operators_depend_on_the_key_and_not_on_the_blocks(cluster, store):
    def draw(_):
        return {"draws": np.array([random.random(), np.random.rand(), torch.rand(1).item()])}

    ds = ocl_ops.read(store)
    first = by_key(ocl_ops.apply(ds, draw))
    assert_same(by_key(ocl_ops.apply(ds.repartition(1), draw)), first)
    assert len(np.unique([each["draws"] for each in first.values()])) == 180
    assert (
        by_key(ocl_ops.apply(ds, draw, seed=1))["000001"]["draws"] != first["000001"]["draws"]
    ).all()


def test_built_in_operators_decode_no_image():
    given = sample() | {"image": EncodedImage(b"not decodable", "jpeg", 6, 8)}
    [(result, _)] = Chain([*DENSE, ops.AddImageSize(), ops.AddEmptyMasks("m")], {})(
        *validate_and_encode(given, {})
    )
    assert result["image"] is given["image"]


def test_none_drops_and_a_list_multiplies_under_distinct_keys():
    assert run(lambda s: None) == []
    assert [each["__key__"] for each, _ in run(lambda s: [s, s], ops.AddImageSize())] == [
        "k_0",
        "k_1",
    ]


def test_results_get_the_canonical_layout():
    def loosen(s):
        masks = torch.from_numpy(s["instance_mask"][..., 0] > 0)
        return s | {"image": s["image"] * 1.0, "instance_mask": masks, "instance_category": [3, 9]}

    assert_same(run(loosen)[0][0], sample())


def test_kinds_follow_renamed_fields():
    for rename in (
        ops.RenameFields({"instance_category": "y"}),
        lambda s: s | {"y": s["instance_category"]},
    ):
        [(_, kinds)] = run(rename)
        assert (kinds["y"].per_instance, kinds["y"].fill) == (True, -1)


def test_declared_kinds_admit_new_fields():
    [(_, kinds)] = run(
        lambda s: s | {"d": s["image"].mean(2), "p": s["image"] + 1}, d="dense", p="plain"
    )
    assert (kinds["d"].role, kinds["p"].role) == ("dense", "plain")


def test_placeholders_are_never_objects():
    fill = [ops.AddEmptyMasks("instance_mask"), ops.AddEmptyBboxes(), lambda s: s]
    [(bare, _)] = run(*fill, given={"__key__": "k", "image": photo(6, 8)})
    assert (bare["instance_mask"].shape, bare["instance_bbox"].shape) == ((0, 6, 8, 1), (0, 4))
    [(boxed, _)] = run(
        *fill, given={"__key__": "k", "image": photo(6, 8), "instance_bbox": np.ones((3, 4))}
    )
    assert boxed["instance_mask"].shape == (3, 6, 8, 1)
    assert boxed["instance_has_mask"].tolist() == [False] * 3


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (DENSE[1], "AddSegmentationMask.*'instance_mask' holds binary.*InstanceMasksToDenseMasks"),
        (lambda s: s | {"depth": np.ones((6, 8))}, "'depth' is the size of the image.*kinds="),
        (lambda s: s | {"image": s["image"] / 255}, "'image' must be uint8.*normalize"),
        (
            lambda s: s | {"image": s["image"][..., :2]},
            r"'image' must be shaped \(H,W,3\)",
        ),
        (
            lambda s: s | {"image": s["image"][:3]},
            r"from \(6, 8\) to \(3, 8\), but 'instance_mask' and 'class_map' did not move",
        ),
        (lambda s: s | {"instance_category": [3]}, "instance_mask has 2, instance_category has 1"),
        (lambda s: s | {"meta": {"a": object()}}, "'meta' holds a dict"),
        (lambda s: s["image"], "returned ndarray"),
        (ops.IntegerToOneHotMask(), "SimpleTransform"),
        (ops.SimpleTransform({"class_map": ops.IntegerToOneHotMask()}), "'class_map' always"),
        (ops.SimpleTransform({"instance_mask": ops.IntegerToOneHotMask()}), "kind 'label_map'"),
        (ops.SimpleTransform({"instance_mask": ops.ConvertToCocoSuperclasses()}), "binary"),
        (ops.MergeCocoThingsAndStuff("o", stuff_key="instance_mask"), "binary"),
        (ops.SimpleTransform({"instance_mask": ops.ResizeNearestExact(4)}), "DenseMaskToTensor"),
        (ops.SimpleTransform({"image": abs}, batch_transform=True), "each batch"),
        (ops.AddBBoxFromInstanceMasks(), "other names"),
        (ops.AddImageSize, "instance"),
        (augment.Resize(4), r"Stream\(augment"),
    ],
)
def test_misuse_is_refused_with_a_remedy(operator, message):
    with pytest.raises(OclOpsError, match=message):
        run(operator)


def boxed():
    return {"__key__": "k", "image": photo(6, 8), "instance_bbox": np.float32([[1, 1, 4, 5]])}


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (
            ops.CanonicalizeBboxes(),
            "CanonicalizeBboxes.*'instance_bbox' already holds xyxy boxes in pixels",
        ),
        (ops.RescaleBboxes(), "RescaleBboxes.*already holds"),
        (ops.ConvertBoxes("xywh", "xyxy"), "already holds"),
        (ops.ConvertBoxes("xyxy", "cxcywh"), "'instance_bbox' always holds xyxy"),
        (lambda s: s | {"image": s["image"][1:]}, "'instance_bbox' did not move"),
    ],
)
def test_boxes_cannot_be_spoilt(operator, message):
    with pytest.raises(OclOpsError, match=message):
        run(operator, given=boxed())


def test_padding_at_the_bottom_moves_no_box():
    [(padded, _)] = run(
        lambda s: s | {"image": np.pad(s["image"], ((0, 2), (0, 0), (0, 0)))}, given=boxed()
    )
    assert padded["image"].shape == (8, 8, 3)


def test_boxes_of_another_convention_become_canonical():
    given = {
        "__key__": "k",
        "image": photo(6, 8),
        "objects.bbox": np.float32([[0.5, 0.25, 1, 0.5]]),
    }
    steps = (
        ops.RenameFields({"objects.bbox": "instance_bbox"}),
        ops.CanonicalizeBboxes(format="yxyx"),
    )
    [(result, _)] = run(*steps, ops.RescaleBboxes(), ops.AddEmptyBboxes(), given=given)
    assert result["instance_bbox"].tolist() == [[2, 3, 4, 6]]


def test_torchvision_transforms_and_composes_work():
    image = v2.Compose([v2.ToImage(), v2.CenterCrop(4), v2.Grayscale(3)])
    masks = v2.Compose([ops.DenseMaskToTensor(), v2.CenterCrop(4)])
    crop = ops.SimpleTransform({"image": image, "instance_mask": masks, "class_map": masks})
    [(result, kinds)] = run(ops.Map(v2.Compose(DENSE), ["instance_mask"]), crop)
    np.testing.assert_array_equal(result["image"], image(sample()["image"]).permute(1, 2, 0))
    assert_same(result["instance_mask"], DENSE[0](sample())["instance_mask"][:, 1:5, 2:6])
    assert kinds["segmentation_mask"].detached


def test_a_stream_does_not_leave_a_detached_field_behind_in_silence(cluster, store, tmp_path):
    small = ops.SimpleTransform(
        {"small": v2.Compose([ops.DenseMaskToTensor(), ops.ResizeNearestExact((8, 9))])}
    )
    chain = [
        ops.DuplicateFields({"class_map": "small"}),
        small,
        ops.ConvertBoxes("xyxy", "xywh", target_key="b"),
    ]
    ocl_ops.write(ocl_ops.apply(ocl_ops.read(store), chain), tmp_path)
    flip = {"batch_size": 60, "shuffle": False, "augment": augment.RandomFlip(1)}
    with pytest.raises(OclOpsError, match="'small' is not in the image's frame"):
        ocl_ops.Stream(tmp_path, **flip)
    with pytest.raises(OclOpsError, match="cannot move 'b'"):
        ocl_ops.Stream(tmp_path, **flip, field_augment={"b": [augment.RandomFlip()]})
    [plain] = ocl_ops.Stream(tmp_path, batch_size=60, shuffle=False)
    [flipped] = ocl_ops.Stream(
        tmp_path, **flip, field_augment={"b": [], "small": [augment.RandomFlip(1)]}
    )
    assert plain["small"].shape == (60, 8, 9)
    assert_same([flipped["small"], flipped["b"]], [plain["small"].flip(-1), plain["b"]])


def test_placeholders_stay_empty_through_later_steps():
    tensors = ops.SimpleTransform(
        {"instance_mask": ops.DenseMaskToTensor(), "instance_bbox": torch.tensor}
    )
    steps = *DENSE, ops.AddEmptyMasks("instance_mask"), ops.AddEmptyBboxes(), tensors
    [(bare, _)] = run(*steps, given={"__key__": "k", "image": photo(6, 8)})
    assert len(bare["instance_mask"]) == len(bare["instance_bbox"]) == 0


def test_a_tensor_under_another_name_keeps_its_axes():
    floats = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Resize((4, 5))])
    steps = ops.DuplicateFields({"image": "x"}), ops.SimpleTransform({"x": floats})
    [(stored, kinds)] = run(*steps, ops.SimpleTransform({"x": ops.OrigCenterCrop()}), x="dense")
    assert (stored["x"].shape, kinds["x"].planar) == ((4, 4, 3), True)


@pytest.mark.parametrize(
    "operator", [ops.ResizeNearestExact(3), ops.OrigCenterCrop(), ops.NormalizeVideo(0, 1)]
)
def test_channels_last_arrays_are_not_taken_for_planes(operator):
    with pytest.raises(OclOpsError, match="channels last"):
        run(
            lambda s: s | {"d": np.ones((6, 8, 1))}, ops.SimpleTransform({"d": operator}), d="dense"
        )


def test_a_v2_transform_does_not_skip_an_array_in_silence():
    with pytest.raises(OclOpsError, match="ToImage"):
        run(ops.SimpleTransform({"image": v2.RandomHorizontalFlip(1)}))


def test_binary_masks_of_the_users_own_are_refused_too():
    with pytest.raises(OclOpsError, match="binary"):
        list(Chain([DENSE[1]], {})(sample(), {}))


def test_classes_and_their_planes_are_both_per_instance():
    [(_, kinds)] = run(ops.VOCInstanceMasksToDenseMasks("instance_mask", "class_map", "classes"))
    assert kinds["classes"].per_instance


def test_writing_in_place_does_not_reach_sibling_samples():
    def increment(value):
        value += 1
        return value

    results = run(lambda s: [s | {"v": np.zeros(2)}] * 3, ops.SimpleTransform({"v": increment}))
    assert [each["v"].tolist() for each, _ in results] == [[1, 1]] * 3


def test_kinds_survive_user_steps_and_windows():
    tensor = v2.Compose([lambda x: x, ops.DenseMaskToTensor()])
    windows = ops.SpatialSlidingWindow(
        (4, 6), (4, 6), (0, 0, 0, 0), ["image", "instance_mask", "class_map"]
    )
    left, right = run(ops.SimpleTransform({"class_map": tensor, "instance_mask": tensor}), windows)
    for name in ("class_map", "instance_mask"):
        assert_same(np.concatenate([left[0][name], right[0][name]], axis=-2), sample()[name])
