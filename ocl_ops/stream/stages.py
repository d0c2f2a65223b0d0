"""Time a Stream's stages one after another, on the first batches of an epoch."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.video import EncodedVideo
from ocl_ops.stream.stored import StoredEpochs

_SECONDS = 2


def time_stages(epochs: StoredEpochs) -> dict[str, float]:
    """Stage -> milliseconds of one thread for a sample."""
    assembler, seconds, samples = epochs.assembler, Counter[str](), 0

    def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        started = time.perf_counter()
        return work(*arguments), time.perf_counter() - started

    def render(samples: Any, draws: Any) -> None:
        assembler.render(samples, draws, 0, "none").finish()

    edges = epochs.plan(0).edges
    [errand, *_] = epochs.errands(0, np.stack([edges[:-1], edges[1:]], axis=1), np.diff(edges))
    with ThreadPoolExecutor(1) as pool, closing(epochs.jobs(0, [errand], pool)) as planned:
        jobs, planning = timed(list, planned)
    for job in jobs:
        draws = [each.draw for each in job.group]
        chosen, reading = timed(assembler.fetch, job.group)
        decoded, decoding = timed(lambda each: list(map(_decoded, each)), chosen)
        render(decoded, draws)  # So that its buffers are warm, as in an epoch.
        _, drawing = timed(render, decoded, draws)
        seconds.update({"read images": reading, "decode": decoding, "resize, pad, paint": drawing})
        samples += len(chosen)
        if seconds.total() > _SECONDS:
            break
    window = sum(len(job.group) for job in jobs)
    return {"read labels, plan": 1000 * planning / window} | {
        name: 1000 * taken / samples for name, taken in seconds.items()
    }


def _decoded(sample: dict[str, Any]) -> dict[str, Any]:
    return {
        name: type(value).from_pixels(np.asarray(value))
        if isinstance(value, EncodedImage | EncodedVideo) and value.codec != "raw"
        else value
        for name, value in sample.items()
    }
