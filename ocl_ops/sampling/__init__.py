"""Which samples an epoch holds, in which batches and on which rank. No Ray and no torch."""

from ocl_ops.sampling.samplers import (
    ClassWeighted,
    Labels,
    Mix,
    Repeat,
    RepeatFactor,
    Sampler,
    Weighted,
)

__all__ = ["ClassWeighted", "Labels", "Mix", "Repeat", "RepeatFactor", "Sampler", "Weighted"]
