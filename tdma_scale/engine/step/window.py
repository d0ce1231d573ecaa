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
        sums = [float(total) for total in self._sums.values()]  # first, so that the clock includes the device
        times = [part / self._processes.world for part in (time.perf_counter() - self._start, self.waiting)]
        totals = self._processes.all_reduce_on_host(torch.tensor(sums + times, dtype=torch.float64))
        return dict(zip([*self._sums, "seconds", "waiting"], totals.tolist(), strict=True))


def is_finite(totals: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, totals.values()))
