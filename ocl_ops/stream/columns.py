"""Which of a source's fields a Stream needs, and what for."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ocl_ops.augment.content import ColorJitter, RandomClip
from ocl_ops.augment.draw import Step
from ocl_ops.errors import SettingError
from ocl_ops.fields.arrow import shape_columns
from ocl_ops.fields.kinds import KEY, SPATIAL_ROLES, Kinds, frame_axis
from ocl_ops.render.objects import instance_locators
from ocl_ops.stream.settings import Settings

# The renderer makes these for every batch.
_RENDERED = ("image_size", "instance_valid")


class Columns(NamedTuple):
    """Fields, by their use.

    Attributes:
        kinds: Of every field to read.
        wanted: Those to put in a batch.
        sizing: The one that gives a sample's size.
        boxes: The one that some augmentation looks at, or "".
        masks: Those whose planes count against `max_mask_pixels`.
        own_steps: The steps of each that does not simply follow the image.
    """

    kinds: Kinds
    wanted: list[str]
    sizing: str
    boxes: str
    masks: list[str]
    own_steps: Mapping[str, Sequence[Step]]

    @classmethod
    def choose(
        cls, settings: Settings, kinds: Kinds, complete: Collection[str], source: str
    ) -> "Columns":
        # Operators may use any field, and make others, so the choice waits until they have run.
        fields = kinds if settings.fields is None or settings.operators else settings.fields
        wanted = _known(fields, kinds, source)
        if {"instance_bbox", "instance_category"} <= set(wanted):
            # Without these, a detector would learn crowds as objects, and absent masks as empty.
            flags = ["instance_crowd", *["instance_has_mask"] * ("instance_mask" in wanted)]
            wanted += [name for name in flags if name in kinds and name not in wanted]
        sizing = _sizing_field(kinds, wanted, complete, source)
        locators = instance_locators(kinds)
        boxes = _box_field(settings.augment, kinds, locators, source)
        if not any(kinds[name].per_instance for name in wanted):
            locators = []
        elif locators and locators[0] in complete:
            locators = locators[:1]
        read = {name: kinds[name] for name in (*wanted, sizing, *locators, boxes) if name}
        masks = [n for n in wanted if kinds[n].role == "masks" and settings.budget.max_mask_pixels]
        masks = [name for name in masks if kinds[name].per_instance or kinds[name].ndim == 4]
        own_steps = {} if settings.operators else _own_steps(settings, kinds, wanted, source)
        own_steps = {name: steps for name, steps in own_steps.items() if name in read}
        return cls(read, wanted, sizing, boxes, masks, own_steps)

    @property
    def for_planning(self) -> list[str]:
        """The small columns, and members of columns, that a plan depends on."""
        shaped = dict.fromkeys([self.sizing, *self.masks])
        shapes = [column for name in shaped for column in shape_columns(name, self.kinds[name])]
        return [KEY, *shapes, *filter(None, [self.boxes])]


def _known(fields: Iterable[str], kinds: Kinds, source: str) -> list[str]:
    names = [name for name in dict.fromkeys([KEY, *fields]) if name not in _RENDERED]
    for name in names:
        if name not in kinds:
            raise SettingError(f"{source} has no field {name!r}. It has {list(kinds)}.")
    return names


def _sizing_field(kinds: Kinds, wanted: list[str], complete: Collection[str], source: str) -> str:
    whole = [
        n for n, k in kinds.items() if k.role in SPATIAL_ROLES and n in complete and not k.detached
    ]
    if not whole:
        raise SettingError(
            f"{source} has no image or mask that every sample has, so it cannot be batched by "
            "size. Keep the image, or read it with ocl_ops.samples."
        )

    def cost(name: str) -> tuple[bool, ...]:
        # Any of them gives the size. Of those not wanted, masks are far less to read than images.
        is_still, is_image = frame_axis(name, kinds[name]) is None, kinds[name].role == "image"
        return name not in wanted, is_still, is_image != (name in wanted)

    return min(whole, key=cost)


def _box_field(augment: Sequence[Step], kinds: Kinds, locators: list[str], source: str) -> str:
    needy = next((step for step in augment if step.needs_boxes), None)
    if needy and not (locators and kinds[locators[0]].role == "boxes"):
        raise SettingError(f"{type(needy).__name__} needs objects' boxes, and {source} has none.")
    return locators[0] if needy else ""


def _own_steps(
    settings: Settings, kinds: Kinds, wanted: list[str], source: str
) -> dict[str, Sequence[Step]]:
    steps = dict(settings.field_augment)
    for name in _known(steps, kinds, source)[1:]:
        kind = kinds[name]
        has_points = kind.role in ("boxes", "keypoints") and not kind.detached
        if name == "image" or (steps[name] and not (kind.role in SPATIAL_ROLES or has_points)):
            raise SettingError(f"field_augment cannot move {name!r}. Leave it out, or give it [].")
    moves = any(not isinstance(step, ColorJitter | RandomClip) for step in settings.augment)
    for name in wanted:
        if kinds[name].detached and name not in steps:
            if moves and kinds[name].is_coded_flow:
                raise SettingError(
                    f"{name!r} holds uint16 codes, not pixels, so `augment` cannot change its "
                    "vectors. Leave it out of `fields`, or use `apply` to decode it (kind 'flow') "
                    "or to let its values stay (kind 'dense')."
                )
            if moves:
                raise SettingError(
                    f"{name!r} is not in the image's frame, so `augment` cannot move the two "
                    f"together. Leave it out of `fields`, or pass field_augment={{{name!r}: []}}."
                )
            steps[name] = []
    return steps
