"""Which labels held-out answers speak against."""

import numpy as np

from tdma_scale.results.predictions import Predictions


def suspects(answers: Predictions) -> list[tuple[int, int, float]]:
    """Row, likelier class, and that class's share of the two's probability. The likeliest mistake is first.

    The answers take all classes to be equally common, so a label is never in doubt for being rare.
    """
    rows = np.flatnonzero(~answers.right if answers.fair is None else ~answers.right & answers.fair)
    odds = answers.confidence[rows] / answers.chance_of(answers.labels)[rows].astype(np.float64).clip(
        min=1e-300
    )
    return [
        (int(rows[at]), int(answers.predicted[rows[at]]), round(float(odds[at] / (1 + odds[at])), 4))
        for at in np.argsort(-odds, kind="stable")
    ]
