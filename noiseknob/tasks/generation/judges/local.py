"""A transformers vision-language model as judge. Scores come from its likelihoods, so there always is one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from noiseknob.datasets.base import Picture
from noiseknob.hub import load_component
from noiseknob.tasks.generation.judges.verdict import Verdict


class LocalJudge:
    def __init__(self, folder: Path, device: str, max_tokens: int) -> None:
        dtype = torch.bfloat16 if device.startswith("cuda") else torch.float32
        self.model = load_component(AutoModelForImageTextToText, folder, dtype=dtype).to(device)
        self.processor = AutoProcessor.from_pretrained(folder)
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # Splitting would enlarge a 512-pixel picture and show it as 17 tiles, at 17 times the cost.
            self.processor.image_processor.do_image_splitting = False
        self.max_tokens = max_tokens

    def _context(self, turns: Sequence[str]) -> str:
        messages: list[dict[str, Any]] = []
        for number, text in enumerate(turns):
            for token in self.processor.tokenizer.all_special_tokens:  # A prompt that spells one stays text.
                text = text.replace(token, f"{token[0]} {token[1:]}")
            content = [*([{"type": "image"}] if number == 0 else []), {"type": "text", "text": text}]
            messages.append({"role": "assistant" if number % 2 else "user", "content": content})
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=True))

    def _inputs(self, picture: Picture, text: str) -> Any:
        images = [Image.fromarray(picture)]
        inputs = self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def _likelihoods(self, picture: Picture, context: str, answers: Sequence[str]) -> list[float]:
        """The probability of each answer as the context's continuation, given that one of them follows."""
        whole = [self.processor.tokenizer.encode(context + answer, add_special_tokens=False) for answer in answers]
        start = next(n for n, tokens in enumerate(zip(*whole, strict=False)) if len(set(tokens)) > 1)
        tails = [ids[start:] for ids in whole]
        logs: dict[int, torch.Tensor] = {}
        # One pass serves every answer whose tokens, but for its last, open this one.
        for longest in sorted(range(len(tails)), key=lambda index: -len(tails[index])):
            if longest in logs:
                continue
            inputs = self._inputs(picture, context + answers[longest])
            output = self.model(**inputs, logits_to_keep=len(tails[longest]) + 1)
            logits = output.logits[0].cpu().double().log_softmax(-1)  # On the CPU: mps has no float64.
            for index, tail in enumerate(tails):
                if len(tail) <= len(tails[longest]) and tail[:-1] == tails[longest][: len(tail) - 1]:
                    logs[index] = logits[range(len(tail)), tail].sum()
        opening = torch.stack([logs[index] for index in range(len(tails))]).softmax(0).tolist()
        # A reply that opens with "1" and goes on to "10" is not the answer 1.
        alone = [
            max(0.0, own - sum(p for other, p in zip(tails, opening, strict=True) if other[:-1][: len(tail)] == tail))
            for tail, own in zip(tails, opening, strict=True)
        ]
        return [probability / sum(alone) for probability in alone]

    @torch.no_grad()
    def rate(self, picture: Picture, turns: Sequence[str], low: int, high: int) -> Verdict:
        context = self._context(turns)
        inputs = self._inputs(picture, context)
        tokens = self.model.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False)[0]
        reply = self.processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        analysis = reply.partition("Score:")[0].rstrip() + "\nScore:"
        scale = range(low, high + 1)
        likelihoods = self._likelihoods(picture, context + analysis, [f" {value}" for value in scale])
        score = sum(value * likelihood for value, likelihood in zip(scale, likelihoods, strict=True))
        return Verdict(score, f"{analysis} {score:.1f}".strip())

    @torch.no_grad()
    def agree(self, picture: Picture, question: str) -> Verdict:
        context = self._context([question])
        space = "" if context[-1].isspace() else " "
        yes, lower_yes, _, _ = self._likelihoods(picture, context, [space + w for w in ("Yes", "yes", "No", "no")])
        return Verdict(yes + lower_yes, f"P(yes) = {yes + lower_yes:.3f}")
