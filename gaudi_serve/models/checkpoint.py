"""What is known of a model before its weights are read."""

import hashlib
import json
from functools import cached_property
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.models.families import FAMILIES
from gaudi_serve.models.files import Files, read_json
from gaudi_serve.models.rotary import Positions

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class Checkpoint:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.files = Files(settings.model, settings.revision, "config.json")
        if self.files.config.get("model_type") != "llama":
            raise StartupError("only llama is supported")
        self.config = AutoConfig.from_pretrained(self.files.folder, trust_remote_code=False)
        self.architecture = FAMILIES[self.config.model_type](self.config)
        self.positions = Positions(self.config, self.architecture)
        self.vocab_size = self.architecture.vocab_size
        self.max_model_len = settings.max_model_len or self.positions.limit
        self.long_context_start = self.positions.long_context_start(self.max_model_len)
        path = self.files.find("generation_config.json")
        self.generation_config = GenerationConfig.from_dict(read_json(path) if path else {})
        ends = self.generation_config.eos_token_id or self.config.eos_token_id
        self.end_token_ids = (ends,) if isinstance(ends, int) else tuple(ends or ())
        self.adapter_names = tuple(settings.lora_modules)
        self.fingerprint = hashlib.sha256(json.dumps(self.files.config).encode()).hexdigest()

    @classmethod
    def open(cls, settings: ModelSettings) -> "Checkpoint":
        return cls(settings)

    @cached_property
    def tokenizer(self) -> Any:
        for name in TOKENIZER_FILES:
            self.files.find(name)
        return AutoTokenizer.from_pretrained(
            self.files.folder, config=self.config, trust_remote_code=False
        )
