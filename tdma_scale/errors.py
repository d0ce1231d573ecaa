"""The errors that end a command with a message and no traceback."""


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


class DatasetError(UserError):
    """A source or dataset that is missing, ambiguous or damaged."""


class SharedError(UserError):
    """Raised on every rank at the same point, so the ranks are still in step after it."""


class Diverged(SharedError):
    """Training has produced NaN."""
