"""Detects prompts that are too long for a model's text encoders."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


class TokenLimits:
    """A model's tokenizers, each with the number of tokens at which its prompts are truncated.

    Args:
        folders: The folder of each tokenizer.
        max_sequence_length: The pipeline's argument of that name. It applies to every encoder but CLIP, whose length
            is fixed.
    """

    def __init__(self, folders: Iterable[Path], max_sequence_length: int | None = None) -> None:
        from transformers import AutoTokenizer

        self._limits: dict[Any, Any] = {}
        for tokenizer in map(AutoTokenizer.from_pretrained, folders):
            has_fixed_length = type(tokenizer).__name__.startswith("CLIP") or not max_sequence_length
            self._limits[tokenizer] = tokenizer.model_max_length if has_fixed_length else max_sequence_length

    def truncates(self, prompt: str) -> bool:
        """Return whether the prompt is too long for any of the tokenizers."""
        return any(len(tokenizer(prompt, verbose=False).input_ids) > limit for tokenizer, limit in self._limits.items())
