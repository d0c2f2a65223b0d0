"""Labels that mix when their images do."""

from collections.abc import Sequence

from ocl_ops.arrays import Array
from ocl_ops.fields.base import Kind, Overlay


class SoftLabel(Kind):
    """(C,) float weights of classes. Mixed samples' add up, each by its share of the picture."""

    role = "soft_label"

    def join(self, values: Sequence[Array], overlays: Sequence[Overlay]) -> Array:
        weighted = [value * each.share for value, each in zip(values, overlays, strict=True)]
        return sum(weighted[1:], weighted[0])
