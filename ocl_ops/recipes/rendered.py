"""Recipes for MOVi, CLEVR and CATER. They take fields under their publishers' names."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ocl_ops import ops
from ocl_ops.arrays import Array
from ocl_ops.augment import CenterCrop
from ocl_ops.recipes.recipe import CUBIC_224, HALF, LINEAR_128, UNIT, Operators, Recipe
from ocl_ops.render.normalization import IMAGENET

_TRAIN_SEED, _EVAL_SEED = 457834752, 457834753
_IMAGE, _MASKED = ("image",), ("image", "mask")
_ONE_HOT = ops.SimpleTransform({"mask": ops.LargestPlaneMask()})
_MASK_KIND = {"mask": "masks"}


def rendered_recipes() -> Iterator[tuple[str, Recipe]]:
    yield from _movi("movi-c", max_instances=10)
    yield from _movi("movi-e", max_instances=23)
    yield from _clevr("clevr", ())
    yield from _clevr("clevr6", [ops.Filter(_under_seven_visible, ["visibility"])])
    yield from _cater("cater", ())
    yield from _cater("cater6", [ops.Filter(_under_seven_present, ["object_positions"])])


def _movi(name: str, max_instances: int) -> Iterator[tuple[str, Recipe]]:
    video: Operators = [ops.RenameFields({"video": "image"})]
    masked: Operators = [
        ops.RenameFields({"video": "image", "segmentations": "mask"}),
        ops.SimpleTransform({"mask": ops.IntegerToOneHotMask(False, max_instances=max_instances)}),
    ]
    yield f"{name}/video/train", Recipe(video, _IMAGE, (), None, True)
    yield f"{name}/video/eval", Recipe(masked, _MASKED, (), None, False)

    models = {
        "dinosaur": (CUBIC_224, IMAGENET, ()),
        "slot-attention": (LINEAR_128, HALF, ()),
        "slot-attention-flow": (LINEAR_128, HALF, ("backward_flow",)),
    }
    for model, (resize, normalize, flow) in models.items():
        floats = ops.SimpleTransform(dict.fromkeys(flow, ops.FlowToTensor()))
        kinds = dict.fromkeys(flow, "dense")  # OCLF resizes the codes as they are.
        fields: tuple[str, ...] = (*_IMAGE, *flow)
        steps: Operators = [*video, ops.SampleSlices(9, fields, seed=_TRAIN_SEED), floats]
        yield f"{name}/{model}/train", Recipe(steps, fields, [resize], normalize, True, {}, kinds)
        fields = (*_MASKED, *flow)
        steps = [*masked, _ONE_HOT, ops.SampleSlices(-1, fields, seed=_EVAL_SEED), floats]
        evaluation = Recipe(
            steps, fields, [resize], normalize, False, {"mask": [LINEAR_128]}, kinds
        )
        yield f"{name}/{model}/eval", evaluation
        if model == "dinosaur":
            check = ops.CheckShape("mask", (max_instances + 1, 128, 128, 1))
            yield f"{name}/benchmark", replace(evaluation, steps=[*steps, check])


def _clevr(name: str, subset: Operators) -> Iterator[tuple[str, Recipe]]:
    geometry = [CenterCrop(192), LINEAR_128]
    steps: Operators = [*subset, ops.SimpleTransform({"mask": ops.BinaryMask()})]
    yield f"{name}/train", Recipe(subset, _IMAGE, geometry, HALF, True)
    yield f"{name}/eval", Recipe(steps, _MASKED, geometry, HALF, False, {}, _MASK_KIND)


def _cater(name: str, subset: Operators) -> Iterator[tuple[str, Recipe]]:
    steps: Operators = [*subset, ops.SampleSlices(3, _IMAGE, seed=_TRAIN_SEED)]
    yield f"{name}/image/train", Recipe(steps, _IMAGE, [LINEAR_128], HALF, True)
    fields = (*_MASKED, "camera_matrix", "object_positions")
    steps = [*subset, ops.SampleSlices(3, fields, seed=_EVAL_SEED), _ONE_HOT]
    yield f"{name}/image/eval", Recipe(steps, fields, [LINEAR_128], HALF, False, {}, _MASK_KIND)
    # OCLF draws one chunk an epoch. A store would freeze that draw, so it holds every chunk.
    steps = [*subset, ops.SplitConsecutive(6, _IMAGE)]
    yield f"{name}/video/train", Recipe(steps, _IMAGE, (), UNIT, True)
    yield (
        f"{name}/video/eval",
        Recipe([*subset, _ONE_HOT], _MASKED, (), UNIT, False, {}, _MASK_KIND),
    )


def _under_seven_visible(visibility: Array) -> bool:
    return bool(visibility.sum() < 7)


def _under_seven_present(positions: Array) -> bool:
    """From (T,K,3) positions, in which an absent entity's are infinite."""
    return bool((~np.isposinf(positions).any(axis=(0, 2))).sum() < 7)
