"""Random crops that tell what they cut. They need torchvision, so are imported only on request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ocl_ops.arrays import Sample, as_array
from ocl_ops.errors import import_extra
from ocl_ops.fields.kinds import CLASS_MASKS, DETACHED, PLAIN, Kind, Kinds
from ocl_ops.ops.base import Operator, names_of
from ocl_ops.ops.mask_tensors import DenseMaskToTensor
from ocl_ops.ops.resizing import ResizeNearestExact
from ocl_ops.ops.video import VideoToTensor

transforms: Any = import_extra("torchvision.transforms", "vision")

_RATIO = (3 / 4, 4 / 3)


class JointRandomResizedCropwithParameters(transforms.RandomResizedCrop):  # type: ignore[misc]
    """torchvision's crop of a (...,H,W) tensor or PIL image, and the same crop of its masks."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = _RATIO,
        interpolation: Any = transforms.InterpolationMode.BILINEAR,
    ) -> None:
        super().__init__(size, scale, ratio, interpolation)

    def forward(
        self, img: Any, masks: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, torch.Tensor], tuple[int, int, int, int]]:
        """Masks are (...,H,W) tensors or (...,H,W,1) arrays. Last come top, left, h and w."""
        window = top, left, height, width = self.get_params(img, self.scale, self.ratio)
        cropped = {}
        for name, mask in (masks or {}).items():
            planes = mask if isinstance(mask, torch.Tensor) else DenseMaskToTensor()(mask)
            part = planes[..., top : top + height, left : left + width]
            cropped[name] = ResizeNearestExact.resize(part, self.size)
        image = transforms.functional.resized_crop(
            img, *window, self.size, self.interpolation, antialias=self.antialias
        )
        return image, cropped, window


@dataclass
class MultiCrop(Operator):
    """Add a teacher's crop of an (H,W,C) image, and a student's crop of that.

    Each view is a float32 tensor (C,size,size) in 0..1, with its masks in `<view>_<mask key>`.
    `params` is the student's top, left, height and width within the teacher's view.
    """

    size: int = 224
    input_key: str = "image"
    teacher_key: str = "teacher"
    student_key: str = "student"
    global_scale: Sequence[float] = (0.8, 1.0)
    local_scale: Sequence[float] = (0.7, 1.0)
    ratio: Sequence[float] = _RATIO
    mask_keys: str | Sequence[str] | None = None

    def __call__(self, sample: Sample) -> Sample:
        if self.input_key not in sample:
            raise ValueError(f"the sample has no {self.input_key!r}; it has {list(sample)}")
        image = sample[self.input_key]
        view = VideoToTensor()(as_array(image)[None])[0]
        masks = {name: sample[name] for name in names_of(self.mask_keys or ())}
        added: Sample = {}
        for key, scale in (
            (self.teacher_key, self.global_scale),
            (self.student_key, self.local_scale),
        ):
            crop = JointRandomResizedCropwithParameters(self.size, scale, self.ratio)
            view, masks, window = crop(view, masks)
            added |= {key: view} | {f"{key}_{name}": mask for name, mask in masks.items()}
        return sample | added | {"params": torch.tensor(window, dtype=torch.float32)}

    def kinds_made(self, kinds: Mapping[str, Kind]) -> Kinds:
        made = {"params": PLAIN}
        for view in (self.teacher_key, self.student_key):
            made[view] = DETACHED
            for name in names_of(self.mask_keys or ()):
                made[f"{view}_{name}"] = replace(DETACHED, fill=kinds.get(name, CLASS_MASKS).fill)
        return made

    @property
    def is_random(self) -> bool:
        return True
