"""A small detector learns as well through the YOLO recipe as through torchvision's steps."""

from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import torch
from helpers import write_store
from torch import nn
from torchvision import tv_tensors
from torchvision.ops import box_iou
from torchvision.transforms import v2

from ocl_ops import recipes

SIZE, STRIDE, BATCH, STEPS = 48, 4, 16, 250


def scene(number):
    """Two bright blocks on noise, one in each half."""
    rng = np.random.default_rng(number)
    image, boxes = rng.integers(0, 70, (SIZE, SIZE, 3), np.uint8), []
    for first in (0, SIZE // 2):
        width, height = rng.integers(9, 20, 2)
        left, top = first + rng.integers(1, SIZE // 2 - width), rng.integers(0, SIZE - height)
        image[top : top + height, left : left + width] = rng.permutation([250, 200, 40])
        boxes.append([left, top, left + width, top + height])
    return {"__key__": str(number), "image": image, "instance_bbox": np.float32(boxes)}


def our_batches(store, seed):
    stream = recipes.yolo(SIZE).stream(store, batch_size=BATCH, seed=seed)
    for batch in (batch for _ in count() for batch in stream):
        pairs = zip(batch["instance_bbox"], batch["instance_valid"], strict=True)
        yield batch["image"], [boxes[valid] for boxes, valid in pairs]


def torchvision_batches(scenes, seed):
    rng = np.random.default_rng(seed)
    steps = v2.Compose(
        [
            v2.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), interpolation=2, fill=114),
            v2.CenterCrop(SIZE),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, None, 0.7),
        ]
    )

    def sample():
        canvas, boxes = np.full((3 * SIZE, 3 * SIZE, 3), 114, np.uint8), []
        centre = rng.integers(SIZE, 2 * SIZE, 2)
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            part, (x, y) = scenes[rng.integers(len(scenes))], centre - np.multiply(corner, SIZE)
            canvas[y : y + SIZE, x : x + SIZE] = part["image"]
            boxes.append(part["instance_bbox"] + np.float32([x, y, x, y]))
        image = tv_tensors.Image(canvas.transpose(2, 0, 1))
        given = tv_tensors.BoundingBoxes(
            np.vstack(boxes), format="XYXY", canvas_size=canvas.shape[:2]
        )
        image, moved = steps(*v2.CenterCrop(2 * SIZE)(image, given))
        return image, moved[(moved[:, 2:] - moved[:, :2]).amin(dim=1) > 2]

    while True:
        images, boxes = zip(*(sample() for _ in range(BATCH)), strict=True)
        yield torch.stack(images), boxes


def trained_score(batches, seed):
    """The mean overlap of unseen objects with the best box of a network that marks each cell."""
    torch.manual_seed(seed)
    layers = []
    for before, stride, dilation in ((3, 2, 1), (16, 2, 1), (16, 1, 2), (16, 1, 1)):
        layers += [
            nn.Conv2d(before, 16, 3, stride, dilation, dilation),
            nn.BatchNorm2d(16),
            nn.ReLU(),
        ]
    network = nn.Sequential(*layers, nn.Conv2d(16, 5, 1))
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    cells = torch.arange(STRIDE / 2, SIZE, STRIDE)
    centres = torch.cartesian_prod(cells, cells).flip(1).repeat(1, 2)
    outwards = torch.tensor([-8, -8, 8, 8])

    for images, boxes in islice(batches, STEPS):
        found = network(images / 255).flatten(2).transpose(1, 2)
        padded = nn.utils.rnn.pad_sequence([*boxes, torch.zeros(1, 4)], batch_first=True)[:-1]
        reaches = (padded[:, None] - centres[:, None]) / outwards
        depth, owner = reaches.amin(dim=3).max(dim=2)
        targets, inside = reaches.take_along_dim(owner[..., None, None], 2)[:, :, 0], depth > 0.1
        loss = nn.functional.binary_cross_entropy_with_logits(found[..., 0], inside.float())
        optimizer.zero_grad()
        (loss + (found[..., 1:] - targets)[inside].abs().mean()).backward()
        optimizer.step()
        schedule.step()

    unseen, overlaps = [scene(n) for n in range(1000, 1100)], []
    images = torch.from_numpy(np.stack([each["image"] for each in unseen])).permute(0, 3, 1, 2)
    with torch.no_grad():
        results = network.eval()(images / 255).flatten(2).transpose(1, 2)
    for each, found in zip(unseen, results, strict=True):
        halves = (centres[:, 0] < SIZE / 2, centres[:, 0] > SIZE / 2)
        best = [found[:, 0].where(half, -torch.inf).argmax() for half in halves]
        boxes = (centres + found[:, 1:] * outwards)[best,]
        overlaps += box_iou(boxes, torch.from_numpy(each["instance_bbox"])).diagonal().tolist()
    return np.mean(overlaps)


@pytest.mark.slow
def test_the_scores_agree_within_the_spread_of_seeds(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On a busy machine, torch's threads mostly wait for each other.
    scenes = list(map(scene, range(128)))
    store = write_store(scenes, tmp_path)
    ours = [trained_score(our_batches(store, seed), seed) for seed in range(3)]
    theirs = [trained_score(torchvision_batches(scenes, seed), seed) for seed in range(3)]
    assert min(ours) > 0.7
    assert abs(np.mean(ours) - np.mean(theirs)) <= max(np.ptp(ours), np.ptp(theirs), 0.02)
