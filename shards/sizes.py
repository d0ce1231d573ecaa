"""Sizes as people type them."""

import re

from tdma_scale.errors import UserError


def parse_size(text: str, setting: str) -> int:
    """Bytes, from `5000000`, `5e6`, `5MB` or `4.8 MiB`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise UserError(f"{setting} is a size such as 100MB, not {text!r}.")
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return round(float(match[1]) * unit)
