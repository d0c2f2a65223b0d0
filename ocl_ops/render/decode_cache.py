"""Decoded images that several views show. It saves time, and never changes a result."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from ocl_ops.codecs.image import EncodedImage
from ocl_ops.codecs.orientation import Region

# Of a larger image, each view decodes only its own part where the codec allows.
_MOST_PIXELS = 4_000_000


class DecodeCache:
    """Keeps the latest images up to a number of bytes. Threads can share one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes, self._lock = most_bytes, 0, threading.Lock()
        self._images: OrderedDict[Hashable, Any] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return DecodeCache, (self._most_bytes,)

    def through(self, image: Any, key: Hashable) -> Any:
        """The image, decoded by way of this cache if that is worth it."""
        if not isinstance(image, EncodedImage) or image.height * image.width > _MOST_PIXELS:
            return image
        return _CachedImage(self, image, key)

    def decode(self, image: EncodedImage, key: Hashable, most_reduction: int) -> Any:
        key = key, most_reduction
        if (decoded := self._images.get(key)) is None:
            decoded = image.decode_region(None, most_reduction)
            with self._lock:
                if self._images.setdefault(key, decoded) is decoded:
                    self._bytes += decoded[0].nbytes
                while self._bytes > self._most_bytes:
                    self._bytes -= self._images.popitem(last=False)[1][0].nbytes
        return decoded


class _CachedImage:
    def __init__(self, cache: DecodeCache, image: EncodedImage, key: Hashable) -> None:
        self._cache, self._image, self._key, self.shape = cache, image, key, image.shape

    def decode_region(self, region: Region | None, most_reduction: int) -> Any:
        return self._cache.decode(self._image, self._key, most_reduction)
