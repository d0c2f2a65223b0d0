"""Refuse ranks that are not sharing one epoch of one Stream.

They compare notes in the process group's store, since a collective would hang a rank that looks at
a batch alone. Whoever comes last sees all the others.
"""

import json
import time
import zlib
from collections.abc import Mapping
from typing import Any

from torch import distributed

from ocl_ops.errors import SettingError
from ocl_ops.sampling.sharding import Position
from ocl_ops.sampling.state import differences
from ocl_ops.stream.ranks import Ranks

_SECONDS_TO_MEET = 5


class RankAgreement:
    """One Stream's checks. Streams are paired across ranks by the order of their first loops."""

    def __init__(self) -> None:
        self._turn: int | None = None  # 0 where there is nothing to compare with.
        self._epochs: list[int] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RankAgreement, ()

    def check_settings(self, ranks: Ranks, state: Mapping[str, Any]) -> None:
        """Call it as each loop begins. Only the first call does anything."""
        group = Ranks.found()
        if self._turn is not None or ranks[:2] != group[:2] or not group.can_talk:
            return
        store, own = _store(), f"ocl_ops/{ranks.rank}"
        name = zlib.crc32(json.dumps([state["source"], state["settings"]]).encode())
        is_familiar, turn = store.add(f"{own}/{name}", 1) > 1, store.add(own, 1)
        keys = [f"ocl_ops/stream/{turn}/{rank}" for rank in range(ranks.world_size)]
        store.set(keys[ranks.rank], json.dumps(state))
        deadline = time.monotonic() + _SECONDS_TO_MEET
        while not (complete := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.01)
        present = [rank for rank, key in enumerate(keys) if complete or store.check([key])]
        if is_familiar and len(present) == 1:  # It looks at a twin of a shared Stream alone.
            store.delete_key(keys[ranks.rank])
            store.add(own, -1)
            self._turn = 0
            return
        for rank, text in zip(present, store.multi_get([keys[r] for r in present]), strict=True):
            if found := differences(state, json.loads(text)):
                causes = (f"{name} is {here} here and {there} there" for name, here, there in found)
                raise SettingError(
                    f"Rank {ranks.rank} has another Stream than rank {rank}: {'; '.join(causes)}. "
                    "Ranks share one epoch, so give all the same store, settings and seed. Pass "
                    "world_size=1 to a Stream that a rank is to read by itself."
                )
        self._turn = turn

    def check_start(self, ranks: Ranks, start: Position) -> None:
        """Call it when a loop goes past its first batch, and so is more than a peek."""
        if not self._turn or self._epochs[-1:] == [start.epoch] or not Ranks.found().can_talk:
            return
        self._epochs.append(start.epoch)
        key = f"ocl_ops/start/{self._turn}/{len(self._epochs)}"
        own = f"epoch {start.epoch}, step {start.step}"
        if (first := _store().compare_set(key, "", own).decode()) != own:
            raise SettingError(
                f"Rank {ranks.rank} began this loop at {own}, and another rank at {first}. Load a "
                "state on every rank. After a peek at a batch, call set_epoch on every rank."
            )


def _store() -> Any:
    return distributed.distributed_c10d._get_default_store()  # It has no public name.
