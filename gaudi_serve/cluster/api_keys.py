"""Reads API keys. A source that is given but holds no key is an error, never an open server."""

import os
from collections.abc import Sequence
from pathlib import Path

from gaudi_serve.errors import StartupError

KEY_VARIABLE = "GAUDI_SERVE_API_KEY"


def gather_keys(given: Sequence[str], path: Path | None) -> list[str]:
    """The keys that were given, with those in this process's environment and in a file."""
    keys = list(dict.fromkeys([*given, *keys_in_environment(), *keys_in_file(path)]))
    if not keys and os.environ.get("VLLM_API_KEY"):
        raise StartupError(f"VLLM_API_KEY is set, but is not read: rename it to {KEY_VARIABLE}")
    return keys


def keys_in_environment() -> list[str]:
    text = os.environ.get(KEY_VARIABLE)
    return [] if text is None else checked_keys(text.replace(",", " ").split(), KEY_VARIABLE)


def keys_in_file(path: Path | None) -> list[str]:
    if path is None:
        return []
    source = f"'api_key_file' {path}"
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise StartupError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{source} is not UTF-8 text") from None
    return checked_keys([line for line in lines if line and not line.startswith("#")], source)


def checked_keys(keys: Sequence[str], source: str) -> list[str]:
    if not keys or not all(keys):
        raise StartupError(f"{source} is given, but holds no key")
    if not all("!" <= character <= "~" for key in keys for character in key):
        raise StartupError(f"a key in {source} has a space, or a character that is not plain ASCII")
    return list(keys)
