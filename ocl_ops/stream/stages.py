"""Time a Stream's stages one after another, on the first batches of an epoch."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ocl_ops.arrays import Sample
from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.sampling.sharding import Position
from ocl_ops.stream.plans import BatchPlan
from ocl_ops.stream.ranks import Ranks
from ocl_ops.stream.rendering import PlanRenderer, fetched
from ocl_ops.stream.stored import StoredEpochs

_SECONDS = 2


def time_stages(epochs: StoredEpochs) -> dict[str, float]:
    """Stage -> milliseconds of one thread for a sample."""
    renderer, seconds, samples = PlanRenderer(epochs.settings), Counter[str](), 0

    def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        started = time.perf_counter()
        return work(*arguments), time.perf_counter() - started

    def changed(plan: BatchPlan, change: Callable[[Sample], Sample]) -> BatchPlan:
        return replace(plan, samples={p: change(plan.samples[p]) for p in plan.sources})

    def render(plan: BatchPlan) -> None:
        renderer(plan, "none").lay_out().finish()

    plans, planning = timed(list, epochs.plans(0, epochs.tasks(Position(0), Ranks(0, 1))[:1], 1))
    for plan in plans:
        read, reading = timed(changed, plan, fetched)
        decoded, decoding = timed(changed, read, _decoded)
        render(decoded)  # So that its buffers are warm, as in an epoch.
        _, drawing = timed(render, decoded)
        seconds.update({"read images": reading, "decode": decoding, "resize, pad, paint": drawing})
        samples += len(plan.positions)
        if seconds.total() > _SECONDS:
            break
    window = sum(len(plan.positions) for plan in plans)
    return {"read labels, plan": 1000 * planning / window} | {
        name: 1000 * taken / samples for name, taken in seconds.items()
    }


def _decoded(sample: Sample) -> Sample:
    return {
        name: type(value).from_pixels(np.asarray(value))
        if isinstance(value, EncodedImage | EncodedVideo) and value.codec != "raw"
        else value
        for name, value in sample.items()
    }
