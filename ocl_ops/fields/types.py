"""Type aliases shared by every layer."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Sample = dict[str, Any]
Size = tuple[int, int]  # Height, width.
