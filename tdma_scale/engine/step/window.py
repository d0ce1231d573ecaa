"""What the steps since the last log line add up to."""

import math
import time
from collections.abc import Mapping

import torch

from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.step.objective import Terms


class Window:
    def __init__(self, processes: Processes, saved: Mapping[str, float]) -> None:
        """`saved` is what `totals` gave at a checkpoint."""
        self._processes, carried = processes, dict(saved)
        self._start = time.perf_counter() - carried.pop("seconds", 0)
        self.waiting = carried.pop("waiting", 0)
        # The sums stay on the device so that no step waits for it. A Mac's GPU has no float64.
        self._dtype = torch.float32 if processes.device.type == "mps" else torch.float64
        self._sums = {
            name: torch.tensor(total * processes.is_main, dtype=self._dtype, device=processes.device)
            for name, total in carried.items()
        }

    def add(self, terms: Terms) -> None:
        for name, term in terms.items():
            self._sums[name] = self._sums[name] + term if name in self._sums else term.to(self._dtype)

    def totals(self) -> dict[str, float]:
        """Each term's sum over all ranks, and a rank's mean `seconds` and seconds of `waiting`."""
        own = {
            name: float(total) for name, total in self._sums.items()
        }  # first, so the clock includes the device
        world = self._processes.world
        own |= {"seconds": (time.perf_counter() - self._start) / world, "waiting": self.waiting / world}
        ranks = self._processes.gather(own)  # by name, since a term may have come up on some ranks only
        names = dict.fromkeys(name for sums in ranks for name in sums)
        return {name: sum(sums.get(name, 0) for sums in ranks) for name in names}


def is_finite(totals: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, totals.values()))
