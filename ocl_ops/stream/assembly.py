"""From tables of compact rows to batches: draw each sample's steps, plan on that, and render."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ocl_ops.arrays import Array, Sample
from ocl_ops.augment.content import RandomClip
from ocl_ops.augment.draw import Draw, Step, draw_steps
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.errors import SettingError
from ocl_ops.fields.arrow import Reader, Rows, shapes_in
from ocl_ops.fields.clips import select, select_frames
from ocl_ops.fields.kinds import KEY, SPATIAL_ROLES, Kinds, frame_axis, merge_kinds
from ocl_ops.ragged.stacking import pad_stack
from ocl_ops.render.canvas import Staging
from ocl_ops.render.renderer import PendingBatch, Renderer
from ocl_ops.stream.ahead import Rendering
from ocl_ops.stream.columns import Columns
from ocl_ops.stream.settings import Settings


class Measured(NamedTuple):
    """What no epoch changes. `shape` is (H,W,C) or (T,H,W,C), and `planes` counts masks."""

    rows: Rows
    row: int
    key: str
    shape: tuple[int, ...]
    planes: int


class Placed(NamedTuple):
    """A sample with its draw. `extent` is its frames, padded height and width, and mask planes."""

    rows: Rows
    row: int
    draw: Draw
    extent: tuple[int, int, int, int]


class Assembler:
    """Does all that depends on a source's fields. `complete` names those that no sample lacks."""

    def __init__(
        self, settings: Settings, kinds: Kinds, complete: Collection[str], source: str
    ) -> None:
        self.settings, self._given, self._complete, self._source = settings, kinds, complete, source
        self.columns = Columns.choose(settings, kinds, complete, source)
        self._renderer = Renderer(
            self.columns.kinds,
            self.columns.wanted,
            optional=set(self.columns.wanted).difference(complete),
            normalize=settings.normalize,
            padding=settings.budget.padding,
            pixel_mask=settings.pixel_mask,
        )
        self._after_operators: Assembler | None = None

    def measure(self, table: pa.Table, image_bytes: Reader | None = None) -> list[Measured]:
        """The table needs only `columns.for_planning`, unless the samples are to be rendered."""
        columns, rows = self.columns, Rows(table, image_bytes)
        axis = frame_axis(columns.sizing, columns.kinds[columns.sizing])
        planes = np.zeros(len(table), np.int64)
        for name in set(columns.masks).intersection(table.column_names):
            planes += [shape[0] if shape else 0 for shape in shapes_in(table[name])]
        shapes: Any = shapes_in(table[columns.sizing])
        if axis is not None:
            shapes = [(shape[axis], *shape[-3:]) for shape in shapes]
        return [
            Measured(rows, row, rows.columns[KEY](row), shape[-3 if axis is None else 0 :], count)
            for row, (shape, count) in enumerate(zip(shapes, planes.tolist(), strict=True))
        ]

    def place(self, samples: Iterable[Measured], epoch: int) -> list[Placed]:
        steps, padding, placed = self.settings.augment, self.settings.budget.padding, []
        for rows, row, key, shape, planes in samples:
            read_boxes = rows.columns.get(self.columns.boxes)
            try:
                draw = self._draw(steps, shape, key, epoch, read_boxes and read_boxes(row))
                canvas = padding.canvas(draw.geometry.size)
            except SettingError as error:
                raise SettingError(f"Sample {key!r}: {error}") from None
            placed.append(Placed(rows, row, draw, (len(draw.frames or (0,)), *canvas, planes)))
        return placed

    def plan(self, window: Sequence[Placed], epoch: int, number: int) -> list[Array]:
        """Batches of indices into an epoch's window of this number, in the order that they come."""
        settings, extents = self.settings, np.array([each.extent for each in window])
        if not settings.shuffle:
            batches = settings.budget.group(extents[:, :3], extents[:, 3])
            return sorted(batches, key=lambda batch: -padded_pixels([window[i] for i in batch]))
        rng = np.random.default_rng([settings.seed, epoch, number, 1])
        order = rng.permutation(len(window))
        batches = settings.budget.group(extents[order, :3], extents[order, 3])
        batches = [order[batches[index]] for index in rng.permutation(len(batches))]
        if settings.budget.fills_batches:  # With the short one last, the others' places are known.
            batches.sort(key=len, reverse=True)
        return batches

    def select(self, group: Sequence[Placed]) -> list[Sample]:
        """The samples, less the frames and objects that their draws leave out."""
        kinds, sizing, samples = self.columns.kinds, self.columns.sizing, []
        for rows, row, draw, _ in group:
            sample = rows[row]
            if draw.frames is not None:
                length = sample[sizing].shape[frame_axis(sizing, kinds[sizing])]
                if len(draw.frames) < length:
                    sample = select_frames(sample, kinds, list(draw.frames), length)
            if draw.kept is not None:
                own = (name for name in sample if name in kinds and kinds[name].per_instance)
                sample |= {name: select(sample[name], draw.kept.tolist()) for name in own}
            samples.append(sample)
        return samples

    def fetch(self, group: Sequence[Placed]) -> list[Sample]:
        """As `select`, with the images' bytes read now."""
        samples = self.select(group)
        for sample in samples:
            if isinstance(image := sample.get("image"), EncodedImage):
                sample["image"] = replace(image, source=image.data)
        return samples

    def operate(self, samples: list[Sample], epoch: int) -> tuple["Assembler", list[Sample]]:
        """The samples after the per-epoch operators, and the Assembler that renders those.

        Operators draw from the global generators, so only the user's own thread may call this.
        """
        if not self.settings.operators:
            return self, samples
        from ocl_ops.ops.chain import Chain, generators_restored

        settings, before, sizing = self.settings, self.columns.kinds, self.columns.sizing
        chain, results = Chain(settings.operators, settings.kinds, f"{settings.seed}/{epoch}"), []
        with generators_restored():
            for sample in samples:
                made = list(chain(sample, before))
                if [_extent_of(each, own, sizing) for each, own in made] != [
                    _extent_of(sample, before, sizing)
                ]:
                    raise SettingError(
                        f"Sample {sample[KEY]!r}: a Stream's operators must give one sample whose "
                        f"{sizing!r} keeps its size, since batches are planned before they run. "
                        "Filter, split and resize in ocl_ops.apply or `augment`."
                    )
                results += made
        known = self._after_operators
        kinds = reduce(merge_kinds, (own for _, own in results))
        # What the batch's samples happen to lack, the operators did not necessarily drop.
        kinds |= {
            n: k for n, k in before.items() if n not in kinds and not any(n in s for s in samples)
        }
        complete = {
            n
            for n in kinds
            if (n in self._complete or n not in before) and all(n in s for s, _ in results)
        }
        if known is None or (known._given, known._complete) != (kinds, complete):
            plain = replace(settings, operators=())
            known = self._after_operators = Assembler(plain, kinds, complete, self._source)
        return known, [sample for sample, _ in results]

    def render(
        self, samples: Sequence[Sample], draws: Sequence[Draw], epoch: int, staging: Staging
    ) -> PendingBatch:
        own_geometries, sizing = {}, self.columns.sizing
        for name, steps in self.columns.own_steps.items():
            framing = name if self.columns.kinds[name].role in SPATIAL_ROLES else sizing
            own_geometries[name] = [
                self._draw(
                    steps, each[framing if framing in each else sizing].shape[-3:], each[KEY], epoch
                ).geometry
                for each in samples
            ]
        geometries, colours = [d.geometry for d in draws], [d.colour for d in draws]
        unfinished = self._renderer(samples, geometries, own_geometries, colours, staging)
        if any(isinstance(step, RandomClip) for step in self.settings.augment):
            chosen = pad_stack([np.array(draw.frames) for draw in draws], -1)
            unfinished.batch.setdefault("frame_index", chosen)
        return unfinished

    def _draw(
        self, steps: Sequence[Step], shape: tuple[int, ...], key: str, epoch: int, boxes: Any = None
    ) -> Draw:
        return draw_steps(steps, shape, f"{self.settings.seed}/{epoch}/{key}", boxes)


class PlannedBatch(NamedTuple):
    """One batch to render. `total` counts the samples of its step, on all ranks."""

    assembler: Assembler
    group: Sequence[Placed]
    total: int

    def rendering(self, epoch: int, staging: Staging, world_size: int) -> Rendering:
        """Run any operators now, and leave the rest for a thread."""
        assembler, group, total = self
        operated = (
            assembler.operate(assembler.fetch(group), epoch)
            if assembler.settings.operators
            else None
        )

        def lay_out() -> PendingBatch:
            renderer, samples = operated or (assembler, assembler.select(group))
            unfinished = renderer.render(samples, [each.draw for each in group], epoch, staging)
            return with_loss_weight(unfinished, total, world_size)

        return Rendering(lay_out, len(group))


def with_loss_weight(unfinished: PendingBatch, total: int, world_size: int) -> PendingBatch:
    """`total` counts the step's samples. A stored field of the same name keeps its place."""
    batch = unfinished.batch
    batch.setdefault("global_batch_size", np.array(total))
    batch.setdefault("loss_weight", np.array(len(batch[KEY]) * world_size / total, np.float32))
    return unfinished


def padded_pixels(group: Sequence[Placed]) -> int:
    return len(group) * prod(map(max, zip(*(each.extent[:3] for each in group), strict=True)))


def _extent_of(sample: Sample, kinds: Kinds, sizing: str) -> tuple[int, ...] | None:
    if sizing not in sample:
        return None
    shape, axis = sample[sizing].shape, frame_axis(sizing, kinds[sizing])
    return (*shape[-3:-1], *(() if axis is None else (shape[axis],)))
