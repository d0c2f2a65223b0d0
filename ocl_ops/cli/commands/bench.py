"""`ocl-ops bench`: how fast a store streams here, and where the time goes."""

import argparse
import json
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch

from ocl_ops.cli.commands.streaming import open_stream
from ocl_ops.cli.tally import BatchTally
from ocl_ops.errors import SettingError
from ocl_ops.render.normalization import IMAGENET
from ocl_ops.stream.stages import time_stages
from ocl_ops.stream.stream import Stream

# A model that waits for less than this share of the time would gain little from a faster loader.
_TOLERABLE_WAIT = 0.1


def run(args: argparse.Namespace) -> None:
    if not args.seconds > 0 or (args.step_ms or 0) < 0:
        raise SettingError("--seconds and --step-ms must be above 0.")
    settings = {"device": args.device, "threads": args.threads}
    stream = open_stream(args, **settings | ({} if args.recipe else {"normalize": IMAGENET}))
    facts = _stream_for(stream, args.seconds, 0)
    facts["stages_ms_per_sample"] = time_stages(stream.epochs)
    if args.step_ms:
        waiting = _stream_for(stream, args.seconds / 2, args.step_ms / 1000)["waiting_share"]
        facts["model_waiting_share"] = waiting
        facts["bottleneck"] = "loader" if waiting > _TOLERABLE_WAIT else "model"
    del facts["waiting_share"]
    print(json.dumps(facts, indent=1) if args.json else "\n".join(_lines(facts, args.step_ms)))


def _stream_for(stream: Stream, seconds: float, step: float) -> dict[str, Any]:
    """The first batch is timed apart, since it loads and compiles code."""
    batches = (batch for _ in count() for batch in stream)
    tally = BatchTally()
    opened, working = time.perf_counter(), 0.0
    next(batches)
    started = time.perf_counter()
    for batch in batches:
        tally.add(batch)
        if step:
            before = time.perf_counter()
            time.sleep(step)  # As a model on a GPU does, it leaves the cores free.
            working += time.perf_counter() - before
        if time.perf_counter() - started > seconds:
            break
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    taken = time.perf_counter() - started
    return {
        "samples_per_second": tally.samples / taken,
        "ms_per_batch": 1000 * taken / tally.batches,
        "first_batch_seconds": started - opened,
        "padding_share": tally.padding_share,
        "waiting_share": 1 - working / taken,
    }


def _lines(facts: dict[str, Any], step_ms: float | None) -> Iterator[str]:
    yield (
        f"{facts['samples_per_second']:,.0f} samples/s, with {facts['padding_share']:.1%} padding. "
        f"The first batch took {facts['first_batch_seconds']:.2f} s."
    )
    yield "\nOne thread's time for a sample"
    stages = facts["stages_ms_per_sample"]
    for name, taken in stages.items():
        yield f"  {name:20} {taken:8.3f} ms {taken / sum(stages.values()):5.0%}"
    if step_ms:
        yield (
            f"\nThe {facts['bottleneck']} is the bottleneck: a {step_ms:g} ms step waited for data "
            f"{facts['model_waiting_share']:.0%} of the time."
        )
    else:
        yield (
            f"\nThe loader is the bottleneck if your model's step takes under "
            f"{facts['ms_per_batch']:.0f} ms. Pass --step-ms to try one."
        )
