"""The files of a model or an adapter, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from gaudi_serve.errors import StartupError

OnBytes = Callable[[int, int], None]  # how many have arrived, out of how many


class Files:
    """A Hub repository is held at one commit, and a file that is cached costs no request."""

    def __init__(self, source: str, revision: str | None, config_name: str) -> None:
        self.source = source
        self.folder = Path(source).expanduser()
        self.commit: str | None = None
        if self.folder.is_dir():
            if revision:
                raise StartupError(f"{source} is a folder, so it has no revision {revision!r}")
            config = self.find(config_name)
        elif config := self._fetch(config_name, revision, required=True):
            self.folder, self.commit = config.parent, config.parent.name
        if config is None:
            raise StartupError(f"{source} has no {config_name}")
        self.config = read_json(config)

    def find(self, name: str, on_bytes: OnBytes | None = None) -> Path | None:
        """The file's place on this machine, after a download if need be."""
        if self.commit:
            return self._fetch(name, self.commit, on_bytes=on_bytes)
        path = self.folder / name
        return path if path.is_file() else None

    def _fetch(
        self, name: str, revision: str | None, required: bool = False, on_bytes: Any = None
    ) -> Path | None:
        source = self.source
        try:
            if cached := try_to_load_from_cache(source, name, revision=revision):
                return Path(cached) if isinstance(cached, str) else None  # or known to be absent
            return Path(hf_hub_download(source, name, revision=revision))
        except errors.LocalEntryNotFoundError:
            if not required:
                return None
            raise StartupError(f"{source} is not cached, and the Hub cannot be reached") from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.HfHubHTTPError) as error:
            raise StartupError(f"{source} is no folder, and the Hub says: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
