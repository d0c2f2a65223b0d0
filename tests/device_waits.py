"""Count, on CPU tensors, the calls that would make the host wait for a GPU."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

# Each reads a tensor's values on the host, or makes a result whose size depends on them.
READS = {"tolist", "item", "cpu", "__bool__", "__int__", "__float__", "__index__"}
READS |= {"nonzero", "masked_select", "unique", "isin", "equal", "allclose", "new_tensor"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        masks = (
            getattr(each, "dtype", None) for each in (index if type(index) is tuple else [index])
        )
        blocking_copy = (name == "tensor" and "device" in kwargs) or (
            name == "to" and args[1:2] == ("cpu",)
        )
        if name in READS or blocking_copy or torch.bool in masks:
            self.calls.append(name)
        return function(*args, **kwargs)


@contextmanager
def counting_waits():
    with Waits() as mode:
        yield mode.calls
