"""The loaders that ocl-ops is measured against. Each reads VOC's source files.

They give what a Stream gives: a normalised float32 image, boxes, classes, difficult flags, a plane
per instance, the class map, valid sizes and valid rows, padded to the batch.
"""

import random
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ocl_ops.batching.normalization import IMAGENET
from ocl_ops.sources.voc.classes import VOC_CLASSES

MEAN, STD = (torch.tensor(part).view(3, 1, 1) for part in IMAGENET)
GAIN, BIAS = 1 / (255 * STD), -MEAN / STD


class VocFiles(Dataset):
    """The XML is parsed once, up front, so that no epoch pays for it."""

    def __init__(self, root: Path, side: int | None, flip: float):
        self.root, self.side, self.flip = root, side, flip
        self.keys = sorted(path.stem for path in (root / "JPEGImages").iterdir())
        self.masked = {path.stem for path in (root / "SegmentationObject").iterdir()}
        self.objects = [self._parse(key) for key in self.keys]

    def __len__(self):
        return len(self.keys)

    def _parse(self, key):
        objects = ElementTree.parse(self.root / "Annotations" / f"{key}.xml").findall("object")
        corners = ("xmin", "ymin", "xmax", "ymax")
        boxes = [[float(each.findtext(f"bndbox/{c}")) for c in corners] for each in objects]
        return (
            np.array(boxes, np.float32).reshape(-1, 4) - np.float32([1, 1, 0, 0]),
            np.array([VOC_CLASSES.index(each.findtext("name")) + 1 for each in objects], np.int64),
            np.array([each.findtext("difficult") == "1" for each in objects], bool),
        )

    def label_maps(self, key):
        """Instance ids and classes, each (H,W), or None. OpenCV cannot read a palette's indices."""
        if key not in self.masked:
            return None
        folders = ("SegmentationObject", "SegmentationClass")
        return [np.array(Image.open(self.root / name / f"{key}.png")) for name in folders]

    def finish(self, index, image, boxes, maps):
        """Drop the objects that the crop removed. Planes are left for `collate` to split."""
        _, categories, difficult = self.objects[index]
        kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
        return self.keys[index], image, boxes[kept], categories[kept], difficult[kept], kept, maps


class HandTuned(VocFiles):
    """OpenCV decoding and torch's uint8 resize. Masks move as two label maps, not as planes."""

    def __getitem__(self, index):
        key = self.keys[index]
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        image = cv2.imread(str(self.root / "JPEGImages" / f"{key}.jpg"), flags)
        boxes, maps = self.objects[index][0], self.label_maps(key)
        if side := self.side:
            height, width = image.shape[:2]
            h, w = (side * length // min(height, width) for length in (height, width))
            top, left = round((h - side) / 2), round((w - side) / 2)
            window = np.s_[top : top + side, left : left + side]
            tensor = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
            tensor = interpolate(tensor, (h, w), mode="bicubic", antialias=True)
            image = tensor[0].permute(1, 2, 0).numpy()[window]
            exact = cv2.INTER_NEAREST_EXACT
            maps = maps and [cv2.resize(each, (w, h), interpolation=exact)[window] for each in maps]
            boxes = boxes * np.float32([w / width, h / height] * 2) - np.float32([left, top] * 2)
            boxes = boxes.clip(0, side)
        if random.random() < self.flip:
            image = cv2.flip(image, 1)
            maps = maps and [cv2.flip(each, 1) for each in maps]
            boxes = boxes[:, [2, 1, 0, 3]]
            boxes[:, ::2] = image.shape[1] - boxes[:, ::2]
        return self.finish(index, cv2.split(image), boxes, maps)


class TorchvisionTuned(VocFiles):
    """torchvision's decoder and v2 transforms on uint8, with all of HandTuned's other tricks."""

    def __init__(self, root, side, flip):
        from torchvision.transforms import v2

        super().__init__(root, side, flip)
        resize = [v2.Resize(side, interpolation="bicubic"), v2.CenterCrop(side)] if side else []
        self.transform = v2.Compose([*resize, v2.RandomHorizontalFlip(flip)])

    def __getitem__(self, index):
        from torchvision import io, tv_tensors

        key = self.keys[index]
        image = io.decode_image(self.root / "JPEGImages" / f"{key}.jpg", mode="RGB")
        boxes = tv_tensors.BoundingBoxes(
            self.objects[index][0], format="XYXY", canvas_size=image.shape[1:]
        )
        maps = self.label_maps(key)
        maps = maps and tv_tensors.Mask(np.stack(maps))
        image, boxes, maps = self.transform(tv_tensors.Image(image), boxes, maps)
        maps = None if maps is None else maps.numpy()
        return self.finish(index, image.numpy(), boxes.numpy(), maps)


class TorchvisionUsual(TorchvisionTuned):
    """As torchvision's detection tutorial has it: XML read per sample, and a plane per object."""

    def __getitem__(self, index):
        from torchvision import io, tv_tensors

        key = self.keys[index]
        image = io.decode_image(self.root / "JPEGImages" / f"{key}.jpg", mode="RGB")
        boxes, categories, difficult = map(torch.from_numpy, self._parse(key))
        maps, size = self.label_maps(key), image.shape[1:]
        planes = torch.zeros(len(boxes), *size, dtype=torch.uint8)
        class_map = torch.full(size, 255, dtype=torch.uint8)
        if maps:
            ids = torch.arange(1, len(boxes) + 1, dtype=torch.uint8).view(-1, 1, 1)
            planes = (torch.from_numpy(maps[0]) == ids).view(torch.uint8)
            class_map = torch.from_numpy(maps[1])
        image, boxes, planes, class_map = self.transform(
            tv_tensors.Image(image),
            tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
            tv_tensors.Mask(planes),
            tv_tensors.Mask(class_map),
        )
        kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        return key, {
            "image": image,
            "image_size": torch.tensor(image.shape[1:]),
            "class_map": class_map,
            "instance_bbox": boxes[kept],
            "instance_mask": planes[kept],
            "instance_category": categories[kept],
            "instance_difficult": difficult[kept],
            "instance_has_mask": torch.full_like(kept, bool(maps))[kept],
            "instance_valid": kept[kept],
        }

    @staticmethod
    def collate(samples):
        batch = {"__key__": [key for key, _ in samples]}
        for name, first in samples[0][1].items():
            values = [fields[name] for _, fields in samples]
            shape = np.max([value.shape for value in values], axis=0)
            fill = {"class_map": 255, "instance_category": -1}.get(name, 0)
            batch[name] = torch.full((len(values), *shape), fill, dtype=first.dtype)
            for padded, value in zip(batch[name], values, strict=True):
                padded[tuple(map(slice, value.shape))] = value
        return batch, {}


def _shared(*shape):
    """uint8 zeros in shared memory, so that handing the batch over copies nothing."""
    if get_worker_info() is None:
        return torch.zeros(shape, dtype=torch.uint8)
    storage = torch.UntypedStorage._new_shared(max(int(np.prod(shape)), 1))
    return torch.empty(0, dtype=torch.uint8).set_(storage, 0, shape)


def collate(samples):
    count, most = len(samples), max(len(sample[2]) for sample in samples)
    sizes = np.array([sample[1][0].shape for sample in samples])
    height, width = sizes.max(axis=0).tolist()
    large = {
        "image": _shared(count, 3, height, width),
        "instance_mask": _shared(count, most, height, width),
        "class_map": _shared(count, height, width).fill_(255),
    }
    small = {
        "image_size": sizes,
        "instance_bbox": np.zeros((count, most, 4), np.float32),
        "instance_category": np.full((count, most), -1),
        "instance_difficult": np.zeros((count, most), bool),
        "instance_has_mask": np.zeros((count, most), bool),
        "instance_valid": np.zeros((count, most), bool),
    }
    images, planes, class_maps = (tensor.numpy() for tensor in large.values())
    for b, (_, channels, boxes, categories, difficult, kept, maps) in enumerate(samples):
        (h, w), k = sizes[b], len(kept)
        for c in range(3):
            images[b, c, :h, :w] = channels[c]
        small["instance_bbox"][b, :k], small["instance_category"][b, :k] = boxes, categories
        small["instance_difficult"][b, :k], small["instance_valid"][b, :k] = difficult, True
        if maps is not None:
            ids = (kept + 1).astype(np.uint8)[:, None, None]
            np.equal(maps[0], ids, out=planes[b, :k, :h, :w].view(bool))
            class_maps[b, :h, :w], small["instance_has_mask"][b, :k] = maps[1], True
    # Small arrays go through the pipe: a shared-memory file each would cost more.
    return {"__key__": [sample[0] for sample in samples]} | large, small


class Loader:
    """A DataLoader with persistent workers, whose images stay uint8 until the last step."""

    def __init__(self, dataset, batch_size, workers):
        cv2.setNumThreads(1)
        torch.set_num_threads(1)  # The workers have the other cores.
        self.loader = DataLoader(
            dataset,
            batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=getattr(dataset, "collate", collate),
            persistent_workers=workers > 0,
        )

    def __iter__(self):
        for batch, small in self.loader:
            batch |= {name: torch.from_numpy(value) for name, value in small.items()}
            # NumPy asks for huge pages, which makes fresh memory cheaper than torch's.
            image = torch.from_numpy(np.empty(batch["image"].shape, np.float32))
            for b, (h, w) in enumerate(batch["image_size"].tolist()):
                image[b].copy_(batch["image"][b]).mul_(GAIN).add_(BIAS)
                if (h, w) != image.shape[2:]:
                    image[b, :, h:], image[b, :, :, w:] = 0, 0
            yield batch | {"image": image}


DATASETS = {
    "hand-tuned": HandTuned,
    "torchvision": TorchvisionUsual,
    "torchvision, tuned": TorchvisionTuned,
}
