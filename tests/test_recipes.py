"""Each recipe, through a store and a Stream, against OCLF's chain called step by step."""

from itertools import product

import numpy as np
import pytest
import torch
from cases import Scene
from helpers import photo, write_applied
from torchvision.transforms import v2

import ocl_ops
from ocl_ops import ops, recipes

IN = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF = v2.Normalize([0.5] * 3, [0.5] * 3)
TO_TENSOR = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
MASKS = ("instance_mask", "segmentation_mask")


def cubic(size, antialias=True):
    return [TO_TENSOR, v2.Resize(size, "bicubic", antialias=antialias), lambda x: x.clamp(0, 1)]


def linear(size):
    return [TO_TENSOR, v2.Resize(size)]


def mask_at(size):
    return [ops.DenseMaskToTensor(), ops.ResizeNearestExact(size), v2.CenterCrop(size)]


def sources(name):
    """Samples as a reader gives them. Odd sides keep pixel centres off the edges when resizing."""
    samples = []
    for number, (height, width, count) in enumerate([(151, 203, 3), (241, 181, 8), (163, 163, 0)]):
        if name.startswith("movi"):
            scene = Scene(128, 128, count, frames=10, seed=number)
            video = np.stack([photo(128, 128, t) for t in range(10)])
            flow = scene.clip[..., :2].astype(np.uint16)
            sample = {
                "video": video,
                "segmentations": scene.clip_ids,
                "backward_flow": flow,
                "depth": flow[..., :1],
            }
        elif name.startswith("cater"):
            scene = Scene(64, 64, 10, frames=13, seed=number)
            positions = np.random.default_rng(number).random((13, 11, 3), np.float32)
            positions[3:, count:] = np.inf
            sample = {
                "image": scene.clip,
                "mask": scene.clip_planes * 255,
                "object_positions": positions,
            }
            sample["camera_matrix"] = positions[:, :4, :1].clip(0, 1).repeat(4, axis=2)
        elif name.startswith("clevr"):
            masks = Scene(240, 320, 10, seed=number).clip_planes[0] * 255
            sample = {
                "image": photo(240, 320),
                "mask": masks,
                "visibility": np.float32(np.arange(11) < count),
            }
        else:
            scene = Scene(height, width, count, seed=number)
            sample = {"image": photo(height, width), "instance_bbox": scene.boxes}
            sample |= {"instance_mask": scene.masks, "instance_category": scene.categories}
            if name.startswith("voc"):
                sample |= {
                    "class_map": scene.class_map(),
                    "instance_has_mask": np.ones(count, bool),
                }
            elif "164k" in name or "27" in name:
                sample["stuffthings_mask"] = scene.class_map(100, 7).repeat(3, axis=2)
        samples.append({"__key__": str(number)} | sample)
    return samples


def photograph_chain(dataset, model, stage):
    """Operators on the sample, then field -> its steps. In training, the crop is left out."""
    first = ops.InstanceMasksToDenseMasks()
    if dataset == "voc":
        first = ops.VOCInstanceMasksToDenseMasks("instance_mask", "class_map")
    prepare = [first, ops.AddSegmentationMaskFromInstanceMask(), ops.AddEmptyMasks(MASKS)]
    whole = [ops.DenseMaskToTensor()]
    ignored = {"ignore_mask": whole} if dataset == "voc" else {}
    squashed, centred = [*cubic((224, 224)), IN], [*cubic(224), v2.CenterCrop(224), IN]
    if "164k" in dataset or "27" in dataset:
        prepare = [
            ops.ConvertCocoStuff164kMasks("segmentation_mask", drop_stuff="things" in dataset)
        ]
        prepare += [ops.SimpleTransform({MASKS[1]: ops.ConvertToCocoSuperclasses()})] * (
            "27" in dataset
        )
        steps = whole if "things" in dataset else mask_at(320)
        return prepare, {"image": centred, MASKS[1]: steps, "ignore_mask": steps}
    if model == "benchmark-boxes":
        return [ops.AddImageSize("image", "original_size")], {
            "image": squashed,
            "instance_bbox": [],
            "original_size": [],
        }
    if model.startswith("benchmark"):
        image, masks = (centred, mask_at(320)) if "ccrop" in model else (squashed, whole)
        return prepare, {"image": image, "instance_bbox": []} | dict.fromkeys(
            MASKS, masks
        ) | ignored
    side = 128 if model in ("slate", "slot-attention") else 224
    image = [*(linear(128) if side == 128 else cubic(224)), IN if "dinosaur" in model else HALF]
    masks = mask_at(side)
    if "origres" in model:
        image, masks = squashed, [*whole, ops.ResizeNearestExact((224, 224))]
    if stage == "train":
        centre = "origres" in model or (dataset == "coco" and model in ("dinosaur", "slate"))
        return [], {"image": image + [v2.CenterCrop(side)] * centre}
    return prepare, {"image": [*image, v2.CenterCrop(side)]} | dict.fromkeys(MASKS, masks) | ignored


def rendered_chain(dataset, model, stage):
    training, one_hot = stage == "train", ops.MultiMaskToTensor()
    seed, prepare = 457834752 if training else 457834753, []
    if dataset == "clevr6":
        prepare = [ops.Filter(lambda visible: visible.sum() < 7, ["visibility"])]
    if dataset == "cater6":
        prepare = [
            ops.Filter(lambda at: np.isfinite(at[:, :, 0]).all(0).sum() < 7, ["object_positions"])
        ]
    if dataset.startswith("clevr"):
        image = [TO_TENSOR, v2.CenterCrop(192), v2.Resize(128), HALF]
        fields = {
            "image": image,
            "mask": [ops.MaskToTensor(), v2.CenterCrop(192), ops.ResizeNearestExact(128)],
        }
    elif dataset.startswith("cater") and model == "video":
        prepare += [ops.SplitConsecutive(6, ["image"])] * training
        fields = {"image": [ops.VideoToTensor()], "mask": [one_hot]}
    elif dataset.startswith("cater"):
        fields = {"image": [*linear(128), HALF], "mask": [one_hot, ops.ResizeNearestExact(128)]}
        fields |= {} if training else {"camera_matrix": [], "object_positions": []}
        prepare += [ops.SampleSlices(3, list(fields), seed=seed)]
    else:
        split = ops.IntegerToOneHotMask(False, max_instances=10 if dataset == "movi-c" else 23)
        prepare = [
            ops.RenameFields({"video": "image", "segmentations": "mask"}),
            ops.SimpleTransform({"mask": split}),
        ]
        fields = {"image": [lambda x: x.transpose(0, 3, 1, 2)], "mask": [lambda x: x[..., 0]]}
        if model != "video":
            image = [*linear(128), HALF] if "slot" in model else [*cubic(224), IN]
            fields = {"image": image, "mask": [one_hot, ops.ResizeNearestExact(128)]}
            fields |= (
                {"backward_flow": [ops.FlowToTensor(), v2.Resize(128)]} if "flow" in model else {}
            )
            prepare += [ops.SampleSlices(9 if training else -1, list(fields), seed=seed)]
    return prepare, {
        name: steps for name, steps in fields.items() if not (training and name == "mask")
    }


def step_by_step(name):
    dataset, *rest = name.split("/")
    chain = photograph_chain if dataset.startswith(("voc", "coco")) else rendered_chain
    prepare, fields = chain(dataset, rest[0], rest[-1])
    samples = sources(name)
    for operator in prepare:
        results = [operator(sample) or [] for sample in samples]
        samples = [
            each
            for result in results
            for each in (result if isinstance(result, list) else [result])
        ]
    for sample, (field, steps) in product(samples, fields.items()):
        for step in steps:
            sample[field] = step(sample[field])
    return {
        each["__key__"]: {field: np.asarray(each[field]) for field in fields} for each in samples
    }


def streamed(recipe, name, folder):
    store = write_applied(sources(name), recipe.operators, folder, recipe.kinds)
    return {
        batch.pop("__key__")[0]: {k: v[0].numpy() for k, v in batch.items() if v.ndim}
        for batch in recipe.stream(store, batch_size=1)
    }


def placements(image, size, flips):
    """Every window of this size, as a random crop and flip could give it."""
    rooms = (range(have - want + 1) for have, want in zip(image.shape[-2:], size, strict=True))
    for y, x, step in product(*rooms, (1, -1) if flips else (1,)):
        yield image[..., y : y + size[0], x : x + size[1]][..., ::step]


def visible(planes):
    return planes[planes.any(axis=(1, 2))]


@pytest.mark.parametrize("name", [n for n in recipes.names() if recipes.get(n).operators])
@pytest.mark.slow
def test_a_recipe_equals_its_chain(name, tmp_path):
    actual, expected = streamed(recipes.get(name), name, tmp_path), step_by_step(name)
    assert actual.keys() == expected.keys()
    for key, fields in expected.items():
        own = actual[key]
        if "ignore_mask" in fields:  # It stays bool.
            fields["ignore_mask"] = fields["ignore_mask"].astype(bool)
        extents = {f"{field}_size" for field in fields} | {"instance_valid", "frame_valid"}
        extents |= {"original_size", "image_transform"} - fields.keys()
        assert own.keys() - extents == fields.keys()
        assert {field: own[field].dtype for field in fields} == {
            f: v.dtype for f, v in fields.items()
        }
        training = name.startswith(("voc", "coco")) and name.endswith("train")
        image, reference = own["image"], fields.pop("image")
        assert training or image.shape == reference.shape
        gaps = (
            np.abs(image[..., ::5, ::5] - each[..., ::5, ::5]).mean()
            for each in placements(reference, image.shape[-2:], training)
        )
        assert min(gaps) < 0.01  # About half a grey level.
        if "instance_mask" in fields and name.endswith("eval"):  # A crop drops what it cuts away.
            own["instance_mask"], fields["instance_mask"] = (
                visible(each["instance_mask"]) for each in (own, fields)
            )
        for field, value in fields.items():
            np.testing.assert_array_equal(own[field], value, field)


def test_without_antialiasing(tmp_path):
    name = "coco/dinosaur-origres/eval"
    actual = streamed(recipes.get(name, antialias=False), name, tmp_path)["1"]["image"]
    for antialias in (False, True):
        expected = v2.Compose([*cubic((224, 224), antialias), IN])(sources(name)[1]["image"])
        assert (np.abs(actual - expected.numpy()).mean() < 0.01) != antialias


def test_the_voc_recipe_on_real_files_equals_oclfs_chain_on_its_shard_fields(
    cluster, real, tmp_path
):
    from PIL import Image

    recipe = recipes.get("voc/benchmark")
    store = ocl_ops.write(recipe.apply(ocl_ops.read_voc(real, "Segmentation/trainval")), tmp_path)
    chain = v2.Compose(
        [
            ops.SimpleTransform({"segmentation-instance": ops.IntegerToOneHotMask()}),
            ops.VOCInstanceMasksToDenseMasks(),
            ops.RenameFields({"segmentation-instance": "instance_mask"}),
            ops.AddSegmentationMaskFromInstanceMask(),
        ]
    )
    batches = list(recipe.stream(store, batch_size=1))
    assert len(batches) == 44
    for batch in batches:
        folders = {
            "segmentation-instance": "SegmentationObject",
            "segmentation-class": "SegmentationClass",
        }
        expected = chain(
            {
                f: np.array(Image.open(real / d / f"{batch['__key__'][0]}.png"))[..., None]
                for f, d in folders.items()
            }
        )
        for field in (*MASKS, "ignore_mask"):
            np.testing.assert_array_equal(batch[field][0], expected[field][..., 0])


def test_a_benchmarks_score_does_not_depend_on_the_batch_size(tmp_path):
    recipe = recipes.get("voc/benchmark")
    store = write_applied(sources("voc")[:2], recipe.operators, tmp_path)

    def overlaps(batch_size):
        """Of the objects and their own masks, as a model at 224 x 224 would give them."""
        for batch in recipe.stream(store, batch_size=batch_size):
            for b, (h, w) in enumerate(batch["instance_mask_size"].tolist()):
                ignored = batch["ignore_mask"][b]
                assert ignored[:, h:].all() & ignored[:, :, w:].all()
                truth = batch["instance_mask"][b, batch["instance_valid"][b], :h, :w] > 0
                small = ops.ResizeNearestExact((224, 224))(truth)
                predicted = ops.ResizeNearestExact((h, w))(small)
                yield float((truth & predicted).sum() / (truth | predicted).sum())

    assert sorted(overlaps(8)) == sorted(overlaps(1))
    assert min(overlaps(8)) > 0.95


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(ValueError, match="voc/dinosaur/eval"):
        recipes.get("voc/dinosaur/val")
