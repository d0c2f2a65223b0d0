"""Each operator in plain NumPy: the benchmark's peer, and the tests' oracle.

These do the obvious thing for well-formed input, and check little. Where an operator gives a
tensor, they give an array.
"""

import random

import numpy as np

from ocl_ops.ops.coco_classes import SUPERCLASSES

SUPERCLASS = np.zeros(184, np.uint8)
for _number, _members in enumerate(SUPERCLASSES.values()):
    SUPERCLASS[list(_members)] = _number


def check_one_hot(x):
    assert ((x == 0) | (x == 1)).all()
    assert (x.sum(axis=0) == 1).all()
    return x


def bounds(masks):
    boxes = np.zeros((len(masks), 4), np.float32)
    for box, mask in zip(boxes, masks[..., 0], strict=True):
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        if len(rows):
            box[:] = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
    return boxes


def compress(x):
    used = np.flatnonzero(x.any(axis=(0, 2, 3)))
    count = used[-1] + 1 if len(used) else 0
    dtype = next(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64) if count <= bits)
    out = np.zeros((x.shape[0], *x.shape[2:]), dtype)
    for k in range(count):
        out |= (x[:, k] != 0).astype(dtype) << k
    return out


def decompress(x):
    count = max(int(x.max()).bit_length(), 1)
    return np.stack([(x >> k) & 1 for k in range(count)], axis=-3).astype(np.float32)


def largest_plane(x):
    planes = np.arange(x.shape[-4])[:, None, None]
    return (x[..., 0].argmax(axis=-3, keepdims=True) == planes).astype(np.float32)


def one_hot(x, ignore=True, most=None):
    x = np.where(x == 255, 0, x) if ignore else x
    ids = np.arange(int(ignore), (most or int(x.max())) + 1, dtype=x.dtype)
    return (x[..., None, :, :, :] == ids[:, None, None, None]).astype(np.uint8)


def voc_dense(s, masks="segmentation-instance", classes="segmentation-class"):
    known = np.where(s[classes] == 255, 0, s[classes])
    planes, found = [], []
    for plane in s[masks] * known:
        values, counts = np.unique(plane[plane != 0], return_counts=True)
        if len(values):
            found.append(values[counts.argmax()])
            planes.append((plane != 0) * found[-1])
    return s | {
        masks: np.array(planes, np.uint8).reshape(-1, *known.shape),
        "instance_category": np.array(found, np.uint8),
        "ignore_mask": (s[classes] == 255)[None],
    }


def expand(x):
    values = np.unique(x)
    values = values[values != 0][:, None, None, None]
    return (x == values) * values if len(values) else np.zeros_like(x)


def flatten(x):
    return x.max(axis=0, keepdims=True, initial=0)


def to_dense(s):
    categories = s["instance_category"].astype(np.uint8)[:, None, None, None]
    return s | {"instance_mask": (s["instance_mask"] != 0) * categories}


def add_segmentation(s):
    return s | {"segmentation_mask": expand(flatten(s["instance_mask"]))}


def boxes_from_masks(x):
    frames, count, height, width, _ = x.shape
    boxes, ids = np.zeros((frames, count - 1, 4), np.float32), np.full((frames, count - 1), -1)
    for t, k in np.ndindex(ids.shape):
        plane = x[t, k + 1, :, :, 0] > 0
        ys, xs = np.flatnonzero(plane.any(axis=1)), np.flatnonzero(plane.any(axis=0))
        if len(xs):
            box = (xs[0] + xs[-1]) / 2, (ys[0] + ys[-1]) / 2, xs[-1] - xs[0], ys[-1] - ys[0]
            boxes[t, k], ids[t, k] = np.divide(box, [width, height, width, height]), k
    return boxes, np.where(ids >= 0, 0, -1), ids


def merge(things, stuff, include_crowd):
    stuff = flatten(stuff)
    replaced = (stuff == 183) | (stuff == 0) if include_crowd else stuff == 183
    return expand(np.where(replaced, flatten(things), stuff))


def stuff_164k(s, drop_stuff=False):
    labels = s["stuffthings_mask"][None, :, :, :1]
    classes = np.where(labels == 255, 0, labels + 1)
    if drop_stuff:
        classes[classes >= 92] = 0
    return s | {"segmentation_mask": expand(classes), "ignore_mask": labels == 255}


def superclasses(x):
    return expand(flatten(SUPERCLASS[x]))


def video(x):
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2)).astype(np.float32) / 255


def per_channel(values):
    return np.array(values, np.float32)[:, None, None]


def resize(x, size):
    """Exact in integers, so it may differ from torch where a centre falls on an edge."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(x.shape[-2:], size, strict=True)
    )
    return x[..., rows[:, None], columns]


def centre_square(x):
    side = min(x.shape[-2:])
    top, left = (round((length - side) / 2) for length in x.shape[-2:])
    return x[..., top : top + side, left : left + side]


def joint_crop(image, masks, size, scale=(0.08, 1)):
    """NumPy has no antialiased resize, so the image goes through torchvision."""
    from torchvision.transforms import RandomResizedCrop, functional

    y, x, h, w = window = RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3))
    cropped = resize(masks[..., y : y + h, x : x + w], (size, size))
    return functional.resized_crop(image, *window, [size, size]), cropped, window


def multi_crop(s, size):
    import torch

    image = torch.from_numpy(video(s["image"][None])[0])
    teacher, teacher_mask, _ = joint_crop(image, s["mask"][..., 0], size, (0.8, 1))
    student, student_mask, window = joint_crop(teacher, teacher_mask, size, (0.7, 1))
    views = {"teacher": teacher, "student": student, "params": np.array(window, np.float32)}
    return s | views | {"teacher_mask": teacher_mask, "student_mask": student_mask}


def part(s, fields, number, index):
    return s | {name: s[name][index] for name in fields} | {"__key__": f"{s['__key__']}_{number}"}


def slices(s, count, fields, seed):
    length = len(s[fields[0]])
    chosen = random.Random(int(s["__key__"]) + seed).sample(range(length), count or length)
    return [part(s, fields, index, index) for index in chosen]


def chunks(s, size, fields):
    count = len(s[fields[0]]) // size
    return [part(s, fields, n, slice(n * size, (n + 1) * size)) for n in range(count)]


def windows(s, width, height, margin):
    padded = np.pad(s["image"], ((margin, margin), (margin, margin), (0, 0)))
    return [
        s
        | {
            "__key__": f"{s['__key__']}_{x - margin}_{y - margin}",
            "image": padded[y : y + height, x : x + width],
        }
        for y in range(0, padded.shape[0], height)
        for x in range(0, padded.shape[1], width)
    ]


def corners(boxes):
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def unit_centres(boxes, height, width):
    both = np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], axis=1)
    return both / np.array([width, height, width, height], np.float32)


def voc_chain(s):
    s = voc_dense(s | {"segmentation-instance": one_hot(s["segmentation-instance"])})
    s["instance_mask"] = s.pop("segmentation-instance")
    del s["instance_category"]
    return add_segmentation(s)


def coco_chain(s):
    s = add_segmentation(to_dense(s))
    del s["instance_category"]
    return s
