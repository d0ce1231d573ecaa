"""Why a read failed, in words that hold no credentials. The libraries' own errors quote the full URL."""

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.manifest import StoredFile

MISSING = "It is missing: check the URL, and that the whole dataset was uploaded."
REFUSED = "Access was refused: check the credentials."
MISTAKEN = "Check the URL and the storage options."


class Failure(Exception):
    """One failed try. Without a remedy another may help: after `wait` seconds, if the server said so."""

    def __init__(self, cause: str, remedy: str | None = None, wait: float | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.wait = cause, remedy, wait


class WrongSize(Exception):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


def of_status(status: int, refused: str = REFUSED) -> Failure:
    remedies = {401: refused, 403: refused, 404: MISSING, 410: MISSING}
    passing = status in (408, 425, 429) or status >= 500
    return Failure(f"HTTP {status}", None if passing else remedies.get(status, MISTAKEN))


def explain(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, TimeoutError):
        return Failure("the server sends nothing, or next to nothing")
    if isinstance(error, ImportError):
        extra = {"s3fs": "s3", "gcsfs": "gcs"}.get(error.name or "")
        remedy = f"Install tdma-scale's extra `{extra}`." if extra else f"{error}."
        return Failure("a package is missing", remedy)
    name = type(error).__name__
    if isinstance(status := getattr(error, "status", None) or getattr(error, "code", None), int):
        return of_status(status)
    if isinstance(error, FileNotFoundError):
        return Failure(name, MISSING)
    # gcsfs reports HTTP 403 as a plain OSError.
    if isinstance(error, PermissionError) or "Credentials" in name or str(error).startswith("Forbidden"):
        return Failure(name, REFUSED)
    if isinstance(error, ValueError | TypeError) or "Validation" in name or "NotFound" in name:
        return Failure(name, MISTAKEN)
    return Failure(name)


def wrong_size(where: str, size: int, file: StoredFile) -> DatasetError:
    fault = "cut short" if size < file.bytes else "altered"
    return damaged(where, f"{fault}: it has {size:,} bytes and the manifest says {file.bytes:,}")


def damaged(where: str, fault: str) -> DatasetError:
    return DatasetError(f"{where} is {fault}. Copy the file again, or shard the images again.")
