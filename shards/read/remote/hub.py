"""Files on the Hugging Face hub, read as those of a web server.

`HfFileSystem` reads 5 MiB ahead of any range, and asks the hub's API about the repository first.
"""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, get_token, is_offline_mode, parse_hf_uri

from tdma_scale.shards.read.failures import Failure
from tdma_scale.shards.read.remote.waiting import Watch
from tdma_scale.shards.read.remote.web import WebFolder

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_NO_REPOSITORY = f"The repository is missing or private: check its name, and {_LOG_IN}."
_REMEDIES = {
    "GatedRepo": f"The repository is gated: ask for access on its page on the hub, and {_LOG_IN}.",
    "RepoNotFound": _NO_REPOSITORY,
    "RevisionNotFound": "The repository has no such revision: check what follows the @.",
    "EgressLimitReached": "The hub's limit on downloads is reached: copy the dataset elsewhere.",
}


class HubFolder(WebFolder):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        if is_offline_mode():
            raise Failure("HF_HUB_OFFLINE is set", "Unset it, or give a local copy of the dataset.")
        place = parse_hf_uri("hf://" + url.partition("://")[2].rstrip("/"))
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        kind = "" if place.type == "model" else f"{place.type}s/"
        revision = "" if place.is_bucket else f"{quote(place.revision or 'main', safe='')}/"
        path = f"{kind}{place.id}/resolve/{revision}{quote(place.path_in_repo)}"
        super().__init__(f"{endpoint.rstrip('/')}/{path}", {})
        self._token = options.get("token", not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN)
        self.limits_requests = True

    def _own_headers(self, watch: Watch) -> dict[str, str]:
        # The user's token is asked for each time: one about to expire is renewed, over the network.
        token = watch.call(get_token) if self._token in (True, None) else self._token
        return self._headers | ({"Authorization": f"Bearer {token}"} if token else {})

    def _refusal(self, status: int, headers: Mapping[str, str]) -> Failure:
        if remedy := _REMEDIES.get(
            headers.get("X-Error-Code", ""), _NO_REPOSITORY if status == 401 else None
        ):
            return Failure(f"HTTP {status}", remedy)
        return super()._refusal(status, headers)
