"""Recipes for VOC and COCO. They take the fields that readers give, or those of OCLF's shards."""

from collections.abc import Iterator

from ocl_ops import ops
from ocl_ops.augment import CenterCrop, RandomCrop, RandomFlip, Resize
from ocl_ops.recipes.recipe import CUBIC_224, HALF, LINEAR_128, Operators, Recipe, Steps
from ocl_ops.recipes.shards import FromVocShard
from ocl_ops.render.normalization import IMAGENET

_MASKS = ("instance_mask", "segmentation_mask")
_FINISH_MASKS: Operators = (ops.AddSegmentationMaskFromInstanceMask(), ops.AddEmptyMasks(_MASKS))
_COCO_MASKS: Operators = (ops.InstanceMasksToDenseMasks(), *_FINISH_MASKS)
_VOC_MASKS: Operators = (
    FromVocShard(),
    ops.VOCInstanceMasksToDenseMasks("instance_mask", "class_map"),
    *_FINISH_MASKS,
)

_CENTRE_224: Steps = (CUBIC_224, CenterCrop(224))
_RANDOM_224: Steps = (CUBIC_224, RandomCrop(224))
_SQUASHED_224: Steps = (Resize((224, 224), interpolation="bicubic"),)
_CENTRE_128: Steps = (LINEAR_128, CenterCrop(128))
_RANDOM_128: Steps = (LINEAR_128, RandomCrop(128))
_CENTRE_320: Steps = (Resize(320), CenterCrop(320))

# Name -> the image's steps in training (a flip follows) and evaluation, and its normalisation.
_MODELS = {
    "coco/dinosaur": (_CENTRE_224, _CENTRE_224, IMAGENET),
    "coco/dinosaur-randcrop": (_RANDOM_224, _CENTRE_224, IMAGENET),
    "coco/dinosaur-origres": (_SQUASHED_224, _SQUASHED_224, IMAGENET),
    "coco/imagenet-vit": (_RANDOM_224, _CENTRE_224, HALF),
    "coco/slot-attention": (_RANDOM_128, _CENTRE_128, HALF),
    "coco/slate": (_CENTRE_128, _CENTRE_128, HALF),
    "voc/dinosaur": (_RANDOM_224, _CENTRE_224, IMAGENET),
    "voc/slot-attention": (_RANDOM_128, _CENTRE_128, HALF),
    "voc/slate": (_RANDOM_128, _CENTRE_128, HALF),
}


def photograph_recipes() -> Iterator[tuple[str, Recipe]]:
    for name, (training, evaluation, normalize) in _MODELS.items():
        voc = name.startswith("voc")
        unmoved: dict[str, Steps] = {"ignore_mask": ()} if voc else {}
        fields = ("image", *_MASKS, *unmoved)
        masks = _VOC_MASKS if voc else _COCO_MASKS
        yield f"{name}/train", Recipe((), ("image",), (*training, RandomFlip()), normalize, True)
        yield f"{name}/eval", Recipe(masks, fields, evaluation, normalize, False, unmoved)

    boxes: dict[str, Steps] = {"instance_bbox": ()}
    full_size = dict.fromkeys(_MASKS, ()) | boxes
    for name in ("coco", "coco20k"):
        steps: Operators = (ops.DropCrowds(), *_COCO_MASKS, ops.AddEmptyBboxes())
        yield f"{name}/benchmark", _benchmark(steps, _SQUASHED_224, full_size)
        cropped = dict.fromkeys(_MASKS, _CENTRE_320) | boxes
        yield f"{name}/benchmark-ccrop", _benchmark(steps, _CENTRE_224, cropped)
    yield "voc/benchmark", _benchmark(_VOC_MASKS, _SQUASHED_224, full_size | {"ignore_mask": ()})
    sized = boxes | {"original_size": ()}
    yield (
        "voc/benchmark-boxes",
        _benchmark(
            [FromVocShard(), ops.AddImageSize(target_key="original_size")], _SQUASHED_224, sized
        ),
    )

    # `read_images` calls the pixel maps `class_map`.
    renamed = ops.RenameFields({"class_map": "stuffthings_mask"})
    stuff = ops.ConvertCocoStuff164kMasks("segmentation_mask")
    things = ops.ConvertCocoStuff164kMasks("segmentation_mask", drop_stuff=True)
    superclasses = ops.SimpleTransform({"segmentation_mask": ops.ConvertToCocoSuperclasses()})
    variants: dict[str, tuple[Operators, Steps]] = {
        "coco-stuff164k": ([renamed, stuff], _CENTRE_320),
        "coco-stuff27": ([renamed, stuff, superclasses], _CENTRE_320),
        "coco-things164k": ([renamed, things], ()),
    }
    for name, (operators, mask_steps) in variants.items():
        own = dict.fromkeys(("segmentation_mask", "ignore_mask"), mask_steps)
        yield f"{name}/benchmark", _benchmark(operators, _CENTRE_224, own)


def _benchmark(steps: Operators, image: Steps, others: dict[str, Steps]) -> Recipe:
    """Evaluation in which every field but the image has steps of its own."""
    return Recipe(steps, ("image", *others), image, IMAGENET, False, others)
