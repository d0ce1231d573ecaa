"""Turns a user's mistake into a message and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tdma_scale.errors import UserError


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(1) from None
