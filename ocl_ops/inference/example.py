"""A model that needs no training, for trying things out."""

import torch
from torch import nn


def edge_finder() -> nn.Module:
    """(B,3,H,W) in 0..1 -> (B,2,H,W) scores for class 0, flat, and class 1, near an edge."""
    slopes = nn.Conv2d(3, 12, 3, padding=1, padding_mode="replicate", groups=3, bias=False)
    scores = nn.Conv2d(12, 2, 1)
    across = torch.tensor([[-1.0, 0, 1]] * 3) / 3
    kernels = torch.stack([across, -across, across.T, -across.T])
    slopes.load_state_dict({"weight": kernels.repeat(3, 1, 1)[:, None]})
    weight = torch.stack([torch.zeros(12, 1, 1), torch.ones(12, 1, 1)])
    scores.load_state_dict({"weight": weight, "bias": torch.tensor([0.25, 0])})
    return nn.Sequential(slopes, nn.ReLU(), scores)
