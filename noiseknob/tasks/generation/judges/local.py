"""A judge that runs a transformers vision-language model locally."""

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
    """A local `Judge`. Its scores come from the likelihoods of the allowed answers, so a score is never missing."""

    def __init__(self, folder: Path, device: str, max_tokens: int) -> None:
        dtype = torch.bfloat16 if device.startswith("cuda") else torch.float32
        self.model = load_component(AutoModelForImageTextToText, folder, dtype=dtype).to(device)
        self.processor = AutoProcessor.from_pretrained(folder)
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # Splitting would enlarge a 512-pixel image and show it as 17 tiles, at 17 times the cost.
            self.processor.image_processor.do_image_splitting = False
        self.max_tokens = max_tokens

    def _chat_prompt(self, turns: Sequence[str]) -> str:
        """Return the turns in the model's chat template, ready for the judge's next reply."""
        messages: list[dict[str, Any]] = []
        for number, text in enumerate(turns):
            # Break up special tokens, so that a prompt that contains one is read as plain text.
            for token in self.processor.tokenizer.all_special_tokens:
                text = text.replace(token, f"{token[0]} {token[1:]}")
            content = [{"type": "text", "text": text}]
            if number == 0:
                content.insert(0, {"type": "image"})
            messages.append({"role": "assistant" if number % 2 else "user", "content": content})
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=True))

    def _inputs(self, image: Picture, text: str) -> Any:
        """Return the model's input tensors for an image and a text."""
        images = [Image.fromarray(image)]
        inputs = self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def _answer_probabilities(self, image: Picture, context: str, answers: Sequence[str]) -> list[float]:
        """Return the probability of each answer as the continuation of `context`, given that one of them follows."""
        encoded = [self.processor.tokenizer.encode(context + answer, add_special_tokens=False) for answer in answers]
        shared_length = next(n for n, tokens in enumerate(zip(*encoded, strict=False)) if len(set(tokens)) > 1)
        tails = [ids[shared_length:] for ids in encoded]  # Each answer's tokens, from where the answers first differ.

        # One forward pass on an answer also scores every answer that, without its last token, is a prefix of it.
        log_probs: dict[int, torch.Tensor] = {}
        for longest in sorted(range(len(tails)), key=lambda index: -len(tails[index])):
            if longest in log_probs:
                continue
            inputs = self._inputs(image, context + answers[longest])
            output = self.model(**inputs, logits_to_keep=len(tails[longest]) + 1)
            token_log_probs = output.logits[0].cpu().double().log_softmax(-1)  # On the CPU: mps has no float64.
            for index, tail in enumerate(tails):
                if len(tail) <= len(tails[longest]) and tail[:-1] == tails[longest][: len(tail) - 1]:
                    log_probs[index] = token_log_probs[range(len(tail)), tail].sum()
        prefix_probs = torch.stack([log_probs[index] for index in range(len(tails))]).softmax(0).tolist()

        # A reply that starts with "1" and continues to "10" is not the answer 1, so subtract the longer answers.
        exact_probs = []
        for tail, prefix_prob in zip(tails, prefix_probs, strict=True):
            longer = (p for other, p in zip(tails, prefix_probs, strict=True) if other[:-1][: len(tail)] == tail)
            exact_probs.append(max(0.0, prefix_prob - sum(longer)))
        return [probability / sum(exact_probs) for probability in exact_probs]

    @torch.no_grad()
    def rate(self, image: Picture, turns: Sequence[str], low: int, high: int) -> Verdict:
        """Generate the judge's analysis, and then score by the mean of the allowed answers, weighted by likelihood."""
        context = self._chat_prompt(turns)
        inputs = self._inputs(image, context)
        tokens = self.model.generate(**inputs, max_new_tokens=self.max_tokens, do_sample=False)[0]
        reply = self.processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        analysis = reply.partition("Score:")[0].rstrip() + "\nScore:"
        scale = range(low, high + 1)
        likelihoods = self._answer_probabilities(image, context + analysis, [f" {value}" for value in scale])
        score = sum(value * likelihood for value, likelihood in zip(scale, likelihoods, strict=True))
        return Verdict(score, f"{analysis} {score:.1f}".strip())

    @torch.no_grad()
    def ask_yes_no(self, image: Picture, question: str) -> Verdict:
        context = self._chat_prompt([question])
        space = "" if context[-1].isspace() else " "
        answers = [space + word for word in ("Yes", "yes", "No", "no")]
        yes, lower_yes, _, _ = self._answer_probabilities(image, context, answers)
        return Verdict(yes + lower_yes, f"P(yes) = {yes + lower_yes:.3f}")
