"""Moving pixels about in batches of [batch, size, size, 3], without waiting for the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad


def send(values: NDArray[np.generic], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":  # A copy from ordinary memory may wait for the work before it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def warp(pixels: torch.Tensor, maps: NDArray[np.float64]) -> torch.Tensor:
    """Nearest neighbour on black. `maps`, [2, 3, batch], take a centred (row, column, 1) to its source."""
    centre = (pixels.shape[1] - 1) / 2
    steps = np.arange(pixels.shape[1]) - centre
    parts = [maps[:, 0, :, None] * steps + maps[:, 2, :, None] + centre, maps[:, 1, :, None] * steps]
    by_row, by_column = send(np.stack(parts), torch.float32, pixels.device)
    rows, columns = (by_row[..., :, None] + by_column[..., None, :]).round_().int()
    return pick(pixels, rows, columns)


def pick(pixels: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Each image's pixels at `rows` and `columns`, and black where those lie outside it."""
    count, size = pixels.shape[:2]
    framed = pad(pixels, (0, 0, 1, 1, 1, 1))
    corners = torch.arange(count, device=pixels.device)[:, None, None] * (size + 2) ** 2 + size + 3
    places = rows.clamp(-1, size) * (size + 2) + corners + columns.clamp(-1, size)
    return framed.reshape(-1, 3).index_select(0, places.view(-1)).view(count, size, size, 3)
