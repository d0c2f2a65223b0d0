"""A kind, a step, a sampler and a reader, each added from outside with public names only."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import write_store

import ocl_ops
from ocl_ops import augment, sampling


class Circles(ocl_ops.Kind):
    """(K,3): x, y and radius."""

    role = "circles"

    def validate(self, name, value, image_size):
        return np.asarray(value, np.float32).reshape(-1, 3), self

    def move(self, value, transform):
        centres = transform.move_points(value[:, :2])
        rims = transform.move_points(value[:, :2] + value[:, 2:] * [1, 0])
        return np.column_stack([centres, np.linalg.norm(rims - centres, axis=1)])


@dataclass(frozen=True)
class RightHalf(augment.Augmentation):
    def __call__(self, geometry, rng):
        height, width = geometry.size
        return geometry.crop(0, width // 2, (height, width - width // 2))


@dataclass(frozen=True)
class ByLabel(sampling.Sampler):
    def counts(self, labels, epoch):
        return labels.column("label").to_numpy()


class DotsReader(ocl_ops.Reader):
    """Each file holds the x and y of one dot."""

    def __init__(self, root):
        self.folder = ocl_ops.Folder.at(root)
        super().__init__(self.folder.files().items(), {"image": "image", "dots": Circles()})

    def load(self, item, repairs):
        x, y = map(int, self.folder.read(item).split())
        image = np.zeros((8, 16, 3), np.uint8)
        image[y, x] = 255
        return {"__key__": item, "image": image, "dots": [x + 0.5, y + 0.5, 1], "label": int(item)}


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "in").mkdir()
    for name, text in {"0": "9 1", "1": "10 2", "3": "14 5"}.items():
        (tmp_path / "in" / name).write_text(text)
    return DotsReader(tmp_path / "in")


def assert_streams(store):
    steps = [RightHalf(), augment.Resize(24, interpolation="nearest"), augment.RandomRotate90()]
    [batch] = ocl_ops.Stream(store, batch_size=8, augment=steps, sampler=ByLabel())
    assert sorted(batch["__key__"]) == ["1", "3", "3", "3"]
    for image, [(x, y, radius)] in zip(batch["image"], batch["dots"], strict=True):
        assert (image[0, int(y), int(x)], radius) == (255, 3)


def test_they_work_together(reader, tmp_path):
    write_store(reader, tmp_path / "store")
    assert_streams(tmp_path / "store")


def test_they_work_on_ray(cluster, reader, tmp_path):
    import ray.cloudpickle

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # As a script's classes go.
    ocl_ops.write(ocl_ops.apply(reader.to_dataset(), [lambda sample: sample]), tmp_path / "store")
    assert_streams(tmp_path / "store")
