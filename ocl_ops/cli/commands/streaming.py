"""The Stream that `preview` and `bench` make from their options."""

import argparse
from typing import Any

import ocl_ops
from ocl_ops import augment
from ocl_ops.fields.kinds import PLAIN
from ocl_ops.store.store import Store
from ocl_ops.stream.stream import Stream


def open_stream(args: argparse.Namespace, **settings: Any) -> Stream:
    store = Store.open(args.store)
    settings |= {"batch_size": args.batch_size, "max_pixels": args.max_pixels, "seed": args.seed}
    if args.recipe:
        return ocl_ops.recipes.get(args.recipe).stream(store, **settings)
    steps: list[augment.Step] = []
    if store.kinds.get("image", PLAIN).ndim == 4:
        steps.append(augment.RandomClip(args.frames))
    if args.resize is not None:
        steps.append(augment.Resize(args.resize))
    if args.crop is not None:
        random_crop = augment.RandomCrop(args.crop, pad_if_needed=True)
        steps.append(random_crop if args.augment else augment.CenterCrop(args.crop))
    elif args.augment and "instance_bbox" in store.kinds:
        steps.append(augment.RandomIoUCrop())
    if args.augment:
        steps += [augment.RandomFlip(), augment.ColorJitter(0.3, 0.3, 0.3, 0.03)]
    unmoved = {name: () for name, kind in store.kinds.items() if kind.detached}
    return Stream(store, augment=steps, field_augment=unmoved, **settings)
