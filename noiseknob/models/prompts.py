"""Whether a model's text encoders read the whole of a prompt."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


class TokenLimits:
    def __init__(self, folders: Iterable[Path], max_sequence_length: int | None = None) -> None:
        """CLIP has a fixed length. Pipelines cut their other encoders' prompts at `max_sequence_length`."""
        from transformers import AutoTokenizer

        self._limits: dict[Any, Any] = {}
        for tokenizer in map(AutoTokenizer.from_pretrained, folders):
            fixed = type(tokenizer).__name__.startswith("CLIP") or not max_sequence_length
            self._limits[tokenizer] = tokenizer.model_max_length if fixed else max_sequence_length

    def cut(self, prompt: str) -> bool:
        return any(len(tokenizer(prompt, verbose=False).input_ids) > n for tokenizer, n in self._limits.items())
