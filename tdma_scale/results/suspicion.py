"""Which labels held-out answers speak against."""

import numpy as np

from tdma_scale.results.predictions import Predictions


def suspects(answers: Predictions) -> list[tuple[int, int, float]]:
    """Row, likelier class, and that class's share of the two's probability. The likeliest mistake is first.

    The answers take all classes to be equally common, so a label is never in doubt for being rare. Nor is
    that of a class's only image, to which the head that did not see it gave no probability at all.
    """
    own = answers.chance_of(answers.labels).astype(np.float64)
    rows = np.flatnonzero(~answers.right & (own > 0))
    odds = answers.confidence[rows] / own[rows]
    return [
        (int(rows[at]), int(answers.predicted[rows[at]]), round(float(odds[at] / (1 + odds[at])), 4))
        for at in np.argsort(-odds, kind="stable")
    ]
