"""The search for near-copies on made-up fingerprints: its time as they grow in number, and what it finds."""

import argparse
import time

import numpy as np

from tdma_scale.shards.near_copies import FINGERPRINT, SIDE, Fingerprints, Numbers, clusters

KINDS = ("varied", "one hash", "one picture")


def made_up(kind: str, count: int) -> tuple[Fingerprints, Numbers]:
    """Fingerprints, and the original of each. A tenth are copies, or all of them for "one picture".

    With "one hash", distinct images differ only slightly, as parts on one background do.
    """
    random = np.random.default_rng(0)
    originals = np.arange(count) % (1 if kind == "one picture" else count - count // 10)
    ground, spread = (random.integers(60, 190, SIDE**2, np.uint8), 25) if kind == "one hash" else (30, 190)
    fingerprints = np.zeros(count, FINGERPRINT)
    grey = fingerprints["grey"]
    grey[:] = (ground + random.integers(0, spread, (originals.max() + 1, SIDE**2), np.uint8))[originals]
    grey += random.integers(0, 2, grey.shape, np.uint8)
    if kind != "one hash":
        fingerprints["hash"] = np.packbits(grey[:, 0:128:2] > grey[:, 1:128:2], 1)
    return fingerprints, originals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    for count in parser.parse_args().counts:
        for kind in KINDS:
            fingerprints, originals = made_up(kind, count)
            started = time.process_time()
            found = clusters(np.arange(count, dtype=np.uint64), fingerprints)
            seconds = time.process_time() - started
            is_copy = originals != np.arange(count)
            joined = (found == found[originals])[is_copy].mean()
            confused = (~is_copy).sum() - len(np.unique(found[~is_copy]))
            print(
                f"{count:>10,} {kind:<12}{seconds:7.2f} CPU s  copies found {joined:.2%}  confused {confused}"
            )


if __name__ == "__main__":
    main()
