"""What is known of a model before its weights are read."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.models.adapters import Adapter
from gaudi_serve.models.families import FAMILIES, check_supported
from gaudi_serve.models.files import Files, read_json
from gaudi_serve.models.quantization import read_scheme
from gaudi_serve.models.rotary import Positions

# A tokenizer is saved as one of these sets, and may have any of the files after them.
VOCABULARY_FILES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",))
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)


class Checkpoint:
    @classmethod
    def open(cls, settings: ModelSettings) -> "Checkpoint":
        """Read the configs. A StartupError says why this model cannot be served as asked."""
        return cls(settings, Files(settings.model, settings.revision, "config.json"))

    def __init__(self, settings: ModelSettings, files: Files) -> None:
        self.settings = settings
        self.files = files
        with _reading(f"config.json of {files.source}"):
            check_supported(files.config)
            self.config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            self.config.name_or_path = files.source  # transformers mends some tokenizers by name
            self.architecture = FAMILIES[self.config.model_type](self.config)
            self.positions = Positions(self.config, self.architecture)
            self.quantization_scheme = read_scheme(files.config, settings.quantization)
        with _reading(f"generation_config.json of {files.source}"):
            path = files.find("generation_config.json")
            self.generation_config = GenerationConfig.from_dict(read_json(path) if path else {})

        self.adapters = [self._open_adapter(*pair) for pair in settings.lora_modules.items()]
        self.adapter_names = tuple(settings.lora_modules)
        self.vocab_size = self.architecture.vocab_size
        self.max_model_len = settings.max_model_len or self.positions.limit
        if self.max_model_len > self.positions.limit:
            raise StartupError(
                f"max_model_len is {self.max_model_len}, "
                f"but {files.source} takes at most {self.positions.limit} tokens"
            )
        self.long_context_start = self.positions.long_context_start(self.max_model_len)

    def _open_adapter(self, name: str, source: str) -> Adapter:
        with _reading(f"adapter_config.json of {source}"):
            return Adapter(name, source, self.architecture)

    @cached_property
    def tokenizer(self) -> Any:
        files = self.files
        if not any(all(map(files.find, names)) for names in VOCABULARY_FILES):
            raise files.lacks("tokenizer.json", ": save the tokenizer beside the model")
        for name in TOKENIZER_FILES:
            files.find(name)
        with _reading(f"the tokenizer of {files.source}"):
            tokenizer = AutoTokenizer.from_pretrained(
                files.folder, config=self.config, trust_remote_code=False
            )
            # Training may have left these on, and they would silently cut or pad prompts.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        return tokenizer

    @cached_property
    def end_token_ids(self) -> tuple[int, ...]:
        """The generation config's, and the tokenizer's, with which a chat template ends a turn."""
        stated = self.generation_config.eos_token_id
        if stated is None:
            stated = self.config.eos_token_id
        ids = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id]
        return tuple(i for i in dict.fromkeys(ids) if i in range(self.vocab_size))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for processes that would compute the same results."""
        adapters = {adapter.name: adapter.files.identity() for adapter in self.adapters}
        facts = [self.files.identity(), self.settings.quantization, self.max_model_len, adapters]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """Name the file at fault: a malformed one can raise nearly any error in transformers."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        detail = " ".join(str(error).split())
        raise StartupError(f"cannot use {what}: {type(error).__name__}: {detail}") from error
