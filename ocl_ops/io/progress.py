"""Progress bars that suit both a terminal and a job's log."""

import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(label: str, total: int | None, unit: str) -> "tqdm[NoReturn]":
    """A bar on standard error that appears only once the work has taken a second."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit if unit == "B" else f" {unit}",
        unit_scale=unit == "B",
        delay=1,
        mininterval=0.1 if sys.stderr.isatty() else 5,
    )
