"""MiniGPT-4 with Vicuna v0 (Zhu et al., arXiv:2304.10592), assembled from transformers' classes.

It follows the official chat of May 2023, when X-IQE used it.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    Blip2Config,
    Blip2QFormerModel,
    Blip2VisionModel,
    DynamicCache,
    LlamaForCausalLM,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from noiseknob.datasets.base import Picture
from noiseknob.errors import NotFinite, UserError, is_out_of_memory, one_line
from noiseknob.hub import UNSAFE_PICKLE_MESSAGE, load_component, silence_libraries
from noiseknob.tasks.generation.judges.minigpt4_files import ENCODER_PREFIXES, MiniGPT4Files

# The text before the image, from MiniGPT-4 (BSD 3-Clause, copyright 2023 Deyao Zhu). The model was trained with it.
_BEFORE_IMAGE = (
    "Give the following image: <Img>ImageContent</Img>. You will be able to see the image once I provide it to you. "
    "Please answer my questions.###Human: <Img>"
)
_SEPARATOR = "###"
_MAX_POSITIONS = 2000  # For the prompt and the reply together. A longer prompt is cut from the left.
_TOP_K, _TOP_P = 50, 0.9


class Conversation(NamedTuple):
    """A conversation about an image that awaits the next reply.

    Attributes:
        image: The image, as `MiniGPT4.embed_images` returns it.
        turns: The questions and the replies in turn. The last is a question.
        seed: Seeds the sampling of the reply.
    """

    image: Tensor
    turns: Sequence[str]
    seed: int


class ImageEncoder(nn.Module):
    """BLIP-2's ViT and Q-Former, and MiniGPT-4's projection to the width of the language model."""

    def __init__(self, files: MiniGPT4Files) -> None:
        super().__init__()
        config, projection = Blip2Config.from_pretrained(files.blip2), _read_projection(files.projection)
        with torch.device("meta"):
            self.vision_model = Blip2VisionModel(config.vision_config)
            self.qformer = Blip2QFormerModel(config.qformer_config)
            self.query_tokens = nn.Parameter(torch.empty(1, config.num_query_tokens, config.qformer_config.hidden_size))
            self.llama_proj = nn.Linear(config.qformer_config.hidden_size, len(projection["llama_proj.bias"]))
        self.vision_model.post_layernorm.eps = 1e-5  # transformers gives it the 1e-6 of the ViT's blocks.
        self.side = config.vision_config.image_size
        try:
            self.load_state_dict(_read_encoder_weights(files.encoder_shards) | projection, assign=True)
        except (RuntimeError, SafetensorError) as error:
            raise UserError(
                f"{files.blip2} and {files.projection} are damaged or do not match ({one_line(error)[:200]}); "
                "download them again"
            ) from error

    def pixel_values(self, images: Sequence[Picture]) -> Tensor:
        resized = [Image.fromarray(image).resize((self.side, self.side), Image.Resampling.BICUBIC) for image in images]
        mean, deviation = torch.tensor(OPENAI_CLIP_MEAN), torch.tensor(OPENAI_CLIP_STD)
        return ((torch.tensor(np.array(resized)) / 255 - mean) / deviation).permute(0, 3, 1, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.vision_model(pixels).last_hidden_state
        queries = self.query_tokens.expand(len(pixels), -1, -1)
        return self.llama_proj(self.qformer(query_embeds=queries, encoder_hidden_states=patches).last_hidden_state)


def _read_encoder_weights(shards: Sequence[Path]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for shard in shards:
        with safe_open(shard, "pt") as file:
            names = [name for name in file.keys() if name.startswith(ENCODER_PREFIXES)]  # noqa: SIM118
            weights |= {name: file.get_tensor(name) for name in names}
    return weights


def _read_projection(path: Path) -> dict[str, Tensor]:
    """Return the projection's tensors from MiniGPT-4's checkpoint, without running any pickled code."""
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)["model"]
        return {name: weights[name] for name in ("llama_proj.weight", "llama_proj.bias")}
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} {UNSAFE_PICKLE_MESSAGE}") from error
    except (RuntimeError, EOFError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not MiniGPT-4's checkpoint ({one_line(error)[:200]}); download it again") from error


def _padded_on_the_left(sequences: list[Tensor]) -> Tensor:
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_side="left")


class MiniGPT4:
    """Answers questions about images, in batches.

    Args:
        files: Its weights.
        device: Where it runs. It computes in float16 on CUDA, and otherwise in float32.
        max_tokens: The longest reply.
        temperature: That of the sampling. 0 takes the most likely token.
    """

    def __init__(self, files: MiniGPT4Files, device: str, max_tokens: int, temperature: float) -> None:
        self.device, self.max_tokens, self.temperature = device, max_tokens, temperature
        self.dtype = torch.float16 if device.startswith("cuda") else torch.float32
        with silence_libraries(["transformers"]):
            self.encoder = ImageEncoder(files).eval().requires_grad_(False).to(device, self.dtype)
            self.vicuna = load_component(LlamaForCausalLM, files.vicuna, dtype=self.dtype, pad_token_id=None).to(device)
        if self.encoder.llama_proj.out_features != self.vicuna.config.hidden_size:
            raise UserError(
                f"{files.projection} is for another size of Vicuna than {files.vicuna}; use the matching one"
            )
        # transformers' own tokenizer splits runs of spaces differently, and Vicuna's config has the wrong special ids.
        self.tokenizer = sentencepiece.SentencePieceProcessor(str(files.vicuna / "tokenizer.model"))
        self._batch_limit: int | None = None

    @torch.no_grad()
    def embed_images(self, images: Sequence[Picture]) -> Tensor:
        """Return each image's embeddings, of the shape (images, queries, width)."""
        return self.encoder(self.encoder.pixel_values(images).to(self.device, self.dtype))

    def token_ids(self, turns: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the ids of the prompt before the image, and of the prompt after it."""
        speakers = ["</Img> ", *("Assistant: " if number % 2 else "Human: " for number in range(1, len(turns)))]
        after = "".join(f"{speaker}{text}{_SEPARATOR}" for speaker, text in zip(speakers, turns, strict=True))
        return self.tokenizer.encode(_BEFORE_IMAGE, add_bos=True), self.tokenizer.encode(f"{after}Assistant:")

    def prompt_embeddings(self, conversation: Conversation) -> Tensor:
        embed = self.vicuna.get_input_embeddings()
        before, after = (embed(torch.tensor(ids, device=self.device)) for ids in self.token_ids(conversation.turns))
        return torch.cat([before, conversation.image, after])[-(_MAX_POSITIONS - self.max_tokens) :]

    def replies(self, conversations: Sequence[Conversation]) -> list[str]:
        """Return the next reply in each conversation. A batch that runs out of memory is halved."""
        replies: list[str] = []
        while batch := conversations[len(replies) :][: self._batch_limit]:
            try:
                replies += map(self._reply_text, self._generate(batch))
            except (RuntimeError, MemoryError) as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self._batch_limit = len(batch) // 2
        return replies

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode([id_ for id_ in ids if 0 < id_ < self.tokenizer.vocab_size()]))

    def _reply_text(self, ids: Sequence[int]) -> str:
        return self._decode(ids).partition(_SEPARATOR)[0].rpartition("Assistant:")[2].strip()

    def _has_ended(self, ids: Sequence[int]) -> bool:
        return ids[-1] in (self.tokenizer.bos_id(), self.tokenizer.eos_id()) or _SEPARATOR in self._decode(ids[-3:])

    def _next_tokens(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Choose each row's token by its own uniform draw, so that no reply depends on the others in its batch."""
        if not logits.isfinite().all():
            raise NotFinite("MiniGPT-4 gave non-finite logits; check its weights")
        if not self.temperature:
            return logits.argmax(1)
        scores = TopPLogitsWarper(_TOP_P)(None, TopKLogitsWarper(_TOP_K)(None, logits / self.temperature))
        cumulative = scores.softmax(1).cumsum(1)
        return (cumulative > draws[:, None] * cumulative[:, -1:]).int().argmax(1)

    @torch.no_grad()
    def _generate(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        """Return the new token ids of each conversation."""
        prompts = [self.prompt_embeddings(conversation) for conversation in conversations]
        embeddings = _padded_on_the_left(prompts)
        mask = _padded_on_the_left([prompt.new_ones(len(prompt), dtype=torch.long) for prompt in prompts])
        draws = np.stack(
            [np.random.default_rng(each.seed).random(self.max_tokens, np.float32) for each in conversations]
        )
        generated: list[list[int]] = [[] for _ in conversations]
        running, positions = set(range(len(conversations))), (mask.cumsum(1) - 1).clamp(min=0)
        cache = DynamicCache(config=self.vicuna.config)
        for draw in torch.tensor(draws, device=self.device).T:
            # The cache is passed by position, because its keyword differs between versions of transformers.
            output = self.vicuna(None, mask, positions, cache, embeddings, use_cache=True, logits_to_keep=1)
            tokens = self._next_tokens(output.logits[:, -1].float(), draw)
            for row, token in enumerate(tokens.tolist()):
                if row in running:
                    generated[row].append(token)
            running = {row for row in running if not self._has_ended(generated[row])}
            if not running:
                break
            embeddings = self.vicuna.get_input_embeddings()(tokens[:, None])
            mask, positions = nn.functional.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
        return generated
