"""Which of a source's fields a Stream needs, what for, and whether its steps suit them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ocl_ops.augment.custom import CustomStep
from ocl_ops.augment.step import Step, all_steps, effects_of
from ocl_ops.errors import SettingError
from ocl_ops.fields import ImageKind, Kind, Masks, SoftLabel
from ocl_ops.fields.arrow import shape_columns
from ocl_ops.fields.kinds import CANONICAL, KEY, Kinds
from ocl_ops.render.composer import Composer
from ocl_ops.render.decode_cache import DecodeCache
from ocl_ops.render.objects import Locators
from ocl_ops.render.renderer import Renderer
from ocl_ops.stream.settings import Settings
from ocl_ops.transforms import Effect

# The renderer makes these for every batch.
_RENDERED = ("image_size", "instance_valid")
_UNLESS_STORED = ("original_size", "image_transform")
# Enough for a mosaic's partners, at COCO's sizes; and for one sample in each thread.
_CACHE_BYTES = {Effect.MIX: 80 << 20, Effect.REPEAT: 24 << 20}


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
        """What to read. Functions may use any field and make others, so `fields` waits for them."""
        fields = None if settings.operators else settings.fields
        if fields is not None and settings.applies_functions:
            usable = (n for n in kinds if cls._can_follow(n, settings, kinds, complete, source))
            fields = [*(name for name in fields if name in kinds), *usable]
        return cls.of(replace(settings, fields=fields), kinds, complete, source)

    @classmethod
    def _can_follow(cls, name: str, settings: Settings, *fields: Any) -> bool:
        try:
            return bool(cls.of(replace(settings, fields=["image", name]), *fields))
        except SettingError:
            return False

    @classmethod
    def of(
        cls, settings: Settings, kinds: Kinds, complete: Collection[str], source: str
    ) -> "Columns":
        """For the very `fields` of these settings."""
        fields = kinds if settings.fields is None else settings.fields
        wanted, effects = _known(fields, kinds, source), effects_of(settings.augment)
        if {"instance_bbox", "instance_category"} <= set(wanted):
            # Without these, a detector would learn crowds as objects, and absent masks as empty.
            flags = ["instance_crowd", *["instance_has_mask"] * ("instance_mask" in wanted)]
            wanted += [name for name in flags if name in kinds and name not in wanted]
        sizing, locators = _sizing_field(kinds, wanted, complete, source), Locators.among(kinds)
        boxes = _needed(settings.augment, "needs_boxes", locators.boxes, source)
        pasted = _needed(settings.augment, "needs_masks", locators.masks, source)
        others = [boxes, pasted, "instance_crowd" if pasted else ""]
        if effects & (Effect.CROP | Effect.WARP) and any(kinds[n].per_instance for n in wanted):
            others += locators  # So that the objects that stay do not depend on `fields`.
        read = {name: kinds[name] for name in (*wanted, sizing, *others) if name in kinds}
        masks = [
            name
            for name, kind in read.items()
            if name in wanted and isinstance(kind, Masks) and settings.budget.max_mask_pixels
            if kind.per_instance or kind.ndim == 4
        ]
        own_steps = {} if settings.operators else _own_steps(settings, kinds, wanted, source)
        own_steps = {name: steps for name, steps in own_steps.items() if name in read}
        if not settings.operators:
            _check_steps(settings.augment, read, own_steps)
            _check_order(settings.augment, read.get(boxes))
            for name in wanted:
                _check_output(name, kinds, settings)
        return cls(read, wanted, sizing, boxes, masks, own_steps)

    @property
    def for_planning(self) -> list[str]:
        """The small columns, and members of columns, that a plan depends on."""
        shaped = dict.fromkeys([self.sizing, *self.masks])
        shapes = [column for name in shaped for column in shape_columns(name, self.kinds[name])]
        return [KEY, *shapes, *filter(None, [self.boxes])]

    def renderer(self, settings: Settings, complete: Collection[str]) -> Renderer:
        """For samples of these `kinds`. `complete` names the fields that no sample lacks."""
        effects, kinds, classes = effects_of(settings.augment), dict(self.kinds), 0
        if Effect.MIX in effects:
            labels = [name for name in ("label", "label_one_hot") if name in kinds]
            kinds |= dict.fromkeys(labels, SoftLabel(dtype="float32", ndim=1))
            classes = _class_count(settings.augment, self.kinds)
        room = next((size for effect, size in _CACHE_BYTES.items() if effect in effects), 0)
        cache = DecodeCache(room) if room else None
        return Renderer(
            kinds,
            self.wanted,
            composer=Composer(kinds, self.own_steps, self.sizing, cache, classes),
            optional=set(self.wanted).difference(complete),
            normalize=settings.normalize,
            padding=settings.budget.padding,
            masks=settings.masks,
            pixel_mask=settings.pixel_mask,
            frame_index=Effect.CHOOSE_FRAMES in effects,
        )


def _known(fields: Iterable[str], kinds: Kinds, source: str) -> list[str]:
    made = {*_RENDERED, *(name for name in _UNLESS_STORED if name not in kinds)}
    names = [name for name in dict.fromkeys([KEY, *fields]) if name not in made]
    for name in names:
        if name not in kinds:
            raise SettingError(f"{source} has no field {name!r}. It has {list(kinds)}.")
    return names


def _sizing_field(kinds: Kinds, wanted: list[str], complete: Collection[str], source: str) -> str:
    whole = [n for n, k in kinds.items() if k.on_pixels and n in complete and not k.detached]
    if not whole:
        raise SettingError(
            f"{source} has no image or mask that every sample has, so it cannot be batched by "
            "size. Keep the image, or read it with ocl_ops.samples."
        )

    def cost(name: str) -> tuple[bool, ...]:
        # Any of them gives the size. Of those not wanted, masks are far less to read than images.
        is_still, is_image = (
            kinds[name].frame_axis(name) is None,
            isinstance(kinds[name], ImageKind),
        )
        return name not in wanted, is_still, is_image != (name in wanted)

    return min(whole, key=cost)


def _needed(augment: Sequence[Step], need: str, field: str, source: str) -> str:
    """The field, if some step has this need; otherwise ""."""
    needy = next((step for step in all_steps(augment) if getattr(step, need)), None)
    if needy and not field:
        what = need.removeprefix("needs_")
        raise SettingError(f"{type(needy).__name__} needs objects' {what}, and {source} has none.")
    return field if needy else ""


def _class_count(augment: Sequence[Step], kinds: Kinds) -> int:
    """The length of a soft `label`."""
    if "label" not in kinds:
        return 0
    given = [getattr(step, "num_classes", None) for step in all_steps(augment)]
    named = [id_ + 1 for id_, _ in kinds["label"].class_names]
    if not (count := max(filter(None, given), default=0) or max(named, default=0)):
        raise SettingError(
            "Mixing samples makes `label` soft, and the store does not name its classes. Pass "
            "num_classes= to the step that mixes, or leave `label` out of `fields`."
        )
    return count


def _check_steps(
    augment: Sequence[Step], kinds: Kinds, own_steps: Mapping[str, Sequence[Step]]
) -> None:
    """Refuse a combination of steps and fields that has no meaning."""
    effects = effects_of(augment)
    for name, kind in kinds.items():
        kind.check_effects(name, effects_of(own_steps[name]) if name in own_steps else effects)
        if name in own_steps and kind.moves and effects & (Effect.MIX | Effect.REPEAT):
            raise SettingError(
                f"{name!r} does not follow the image, so it cannot go with steps that mix or "
                "repeat samples. Leave it out of `fields`."
            )
    for step in all_steps(augment):
        if isinstance(step, CustomStep):
            step.check({name: kind for name, kind in kinds.items() if name not in own_steps})
    _class_count(augment, kinds if Effect.MIX in effects else {})


def _check_order(steps: Sequence[Step], boxes: Kind | None, earlier: Effect = Effect.NONE) -> None:
    """A crop that is chosen by its boxes needs those of one picture."""
    for step in steps:
        if step.crops_by_boxes and Effect.MIX in earlier:
            raise SettingError(f"{type(step).__name__} must come before samples are mixed.")
        if step.crops_by_boxes and boxes and boxes.ndim > 2:
            raise SettingError(
                f"{type(step).__name__} needs one box for each object, and these have one in each "
                "frame. Use RandomResizedCrop."
            )
        for branch in step.branches:
            _check_order(branch, boxes, earlier)
        earlier |= effects_of([step])


def _check_output(name: str, kinds: Kinds, settings: Settings) -> None:
    """Refuse settings that cannot be applied to this field of a batch."""
    kind = kinds[name]
    if (
        settings.masks == "index"
        and isinstance(kind, Masks)
        and kind.per_instance
        and kind.ndim > 4
    ):
        raise SettingError(f'{name!r} has frames, so masks="index" cannot hold it. Use "packed".')
    if not isinstance(kind, ImageKind):
        return
    if settings.normalize:
        settings.normalize.levels_for(kind)  # Refuses numbers that do not suit it.
    may_have_image = "image" in kinds or settings.applies_functions
    if not may_have_image and Effect.RECOLOUR in effects_of(settings.augment):
        raise SettingError(
            f"Steps that change colours act on 'image' alone, and there is only {name!r}. Rename "
            "it with ops.RenameFields."
        )


def _own_steps(
    settings: Settings, kinds: Kinds, wanted: list[str], source: str
) -> dict[str, Sequence[Step]]:
    steps = dict(settings.field_augment)
    for name in _known(steps, kinds, source)[1:]:
        kind = kinds[name]
        can_move = kind.on_pixels or (kind.moves and not kind.detached)
        if name == "image" or (steps[name] and not can_move):
            raise SettingError(f"field_augment cannot move {name!r}. Leave it out, or give it [].")
    for name in wanted:
        kind = kinds[name]
        # Stores of 0.2.0 may hold keypoints as a plain field.
        is_adrift = kind.detached or (CANONICAL.get(name, kind).moves and not kind.moves)
        if is_adrift and name not in steps:
            if Effect.MOVE in effects_of(settings.augment):
                raise SettingError(_why_it_cannot_move(name, kinds))
            steps[name] = []
    return steps


def _why_it_cannot_move(name: str, kinds: Kinds) -> str:
    if kinds[name].is_coded_flow:
        return (
            f"{name!r} holds uint16 codes, not pixels, so `augment` cannot change its vectors. "
            "Leave it out of `fields`, or use `apply` to decode it (kind 'flow') or to let its "
            "values stay (kind 'dense')."
        )
    declare = f"say what it holds with kinds={{{name!r}: ...}}, such as 'keypoints' or 'plain'; "
    return (
        f"{name!r} is not in the image's frame, so `augment` cannot move the two together. "
        f"Either {'' if kinds[name].moves else declare}leave it out of `fields`, or pass "
        f"field_augment={{{name!r}: []}}."
    )
