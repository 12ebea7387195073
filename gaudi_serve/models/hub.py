"""Fetches files from the Hugging Face Hub. One that is cached, or known to be absent, costs no
request: so a second start is quick and works offline."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from tqdm import tqdm

from gaudi_serve.errors import StartupError

OnBytes = Callable[[int, int], None]  # how many have arrived, out of how many

# A huge timeout means "never", but the Hub's HTTP client fails on one past epoll's 24 days.
_LONGEST_TIMEOUT_S = 24 * 86400
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_S)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT_S)


class HubUnreachableError(StartupError):
    pass


def fetch(repo: str, revision: str | None, name: str, on_bytes: OnBytes | None) -> Path | None:
    """The file's place in the cache, or None if the repository has no such file."""
    try:
        if cached := try_to_load_from_cache(repo, name, revision=revision):
            return Path(cached) if isinstance(cached, str) else None
        _ask(hf_hub_url(repo, name, revision=revision), repo, name)
        return Path(hf_hub_download(repo, name, revision=revision, tqdm_class=_bar(on_bytes)))
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated: accept its terms on the Hub, then set HF_TOKEN or `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{repo} has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{repo} is neither a folder nor a repository on the Hub (a private one needs HF_TOKEN)"
        ) from None
    except HubUnreachableError:
        raise
    except Exception as error:  # the types belong to whichever HTTP client huggingface_hub uses
        if _status(error) == 404:
            return None
        detail = " ".join(str(error).split())
        raise StartupError(f"cannot download {name} of {repo}: {detail}") from None


def record_absence(snapshot: Path, name: str) -> None:
    """huggingface_hub does this only if the 404 names its commit, which a mirror's may not."""
    marker = snapshot.parent.parent / ".no_exist" / snapshot.name / name
    with suppress(OSError):  # the cache may be read-only
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _ask(url: str, repo: str, name: str) -> None:
    """Try once, where a download would retry a dead network for half a minute."""
    try:
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if _status(error) in (401, 403, 404):
            raise
        message = f"{name} of {repo} is not cached, and the Hub cannot be reached: {error}"
        raise HubUnreachableError(message) from None


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _bar(on_bytes: OnBytes | None) -> Any:
    class Bar(tqdm):
        """Reports where tqdm would draw."""

        def display(self, *_: Any, **__: Any) -> None:
            if on_bytes and self.total:
                on_bytes(self.n, self.total)

        def close(self) -> None:
            self.display()
            self.disable = True

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these two, Xet opens a second bar for its compressed bytes."""

        set_transfer_postfix_str = update_transfer

    return Bar
