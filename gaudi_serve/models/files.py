"""The files of a model or an adapter, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from gaudi_serve.errors import StartupError
from gaudi_serve.models import hub

logger = logging.getLogger(__name__)

NUM_SAMPLES = 64
SAMPLE_BYTES = 4096


class Files:
    """A repository is held at the commit of its config, so that its files belong together."""

    def __init__(self, source: str, revision: str | None, config_name: str) -> None:
        self.source = source
        self.folder = Path(source).expanduser()
        self.commit: str | None = None
        self._unreachable: hub.HubUnreachableError | None = None
        if self.folder.is_dir():
            if revision:
                raise StartupError(f"{source} is a folder, so it has no revision {revision!r}")
        elif config := hub.fetch(source, revision, config_name, None):
            self.folder, self.commit = config.parent, config.parent.name
        else:
            raise StartupError(f"{source} is neither a folder nor a repository with {config_name}")
        self.config = read_json(self.require(config_name))

    def find(self, name: str, on_bytes: hub.OnBytes | None = None) -> Path | None:
        """The file's place on this machine, after a download if need be."""
        path = self.folder / name
        if self.commit and not path.is_file() and not self._unreachable:
            try:
                if hub.fetch(self.source, self.commit, name, on_bytes) is None:
                    hub.record_absence(self.folder, name)
            except hub.HubUnreachableError as error:
                # `hf download` records no absences, and what it cached must work offline.
                if not any(self.folder.glob("*.safetensors")):
                    raise
                self._unreachable = error
                logger.warning("Using only the cached files, since %s", error)
        return path if path.is_file() else None

    def require(self, name: str, on_bytes: hub.OnBytes | None = None) -> Path:
        if path := self.find(name, on_bytes):
            return path
        raise self.lacks(name)

    def lacks(self, what: str, advice: str = "") -> StartupError:
        if self._unreachable:
            return StartupError(f"{self.source} has no cached {what}, and the Hub is out of reach")
        return StartupError(f"{self.source} has no {what}{advice}")

    def identity(self) -> str:
        """The same on every node. A folder's weights are sampled, since they may be very large."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for path in sorted(filter(Path.is_file, self.folder.glob("*.safetensors"))):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for offset in range(0, size, max(SAMPLE_BYTES, size // NUM_SAMPLES)):
                    file.seek(offset)
                    digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
