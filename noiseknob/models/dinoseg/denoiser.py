"""The denoiser of `model=dinoseg`. Its latents hold a random binary code for each segment.

The network treats all bits alike, and has no weights for a particular bit. It estimates which tokens share a segment,
from the image and from how well their codes agree so far, and adds up the evidence for each bit within those groups.
So all bits follow the same borders.

The evidence for a bit is half its log-likelihood ratio. A belief is a bit's expected sign, from -1 to 1.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from noiseknob.models.dinoseg.encoder import Condition, pair_logits, sum_by_token, to_cells, to_grid
from noiseknob.schedules.tables import scaled_linear

BITS = 16
LATENT_SCALE = 0.2  # A clean bit is plus or minus this.
_WIDTH, _LAYERS = 48, 4
_AGREEMENT_SCALE = 8 / BITS  # The factor on the dot product of two codes, in a logit.


class _TokenInputs(NamedTuple):
    """What all layers know of the tokens. Each tensor has the shape (batch, TOKENS, ...)."""

    evidence: Tensor  # Summed over the token's own cells.
    own_belief: Tensor  # From that evidence alone.
    previous: Tensor  # The belief of the previous sampling step.
    sizes: Tensor
    prior: Tensor  # The encoder's logit that two tokens share a segment.


def _agreement(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean product of two beliefs over their bits."""
    return (first * second).mean(-1, keepdim=True)


def _gates(count: int) -> nn.Linear:
    """Return a layer that computes `count` weights, which start near 0."""
    layer = nn.Linear(_WIDTH, count)
    layer.weight.data *= 0.1
    layer.bias.data.zero_()
    return layer


class _GroupingLayer(nn.Module):
    """Estimates which tokens share a segment, and updates each token's belief from its group."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.out_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.logit_gates, self.belief_gates = _gates(7), _gates(4)
        self.query_key_value = nn.Linear(_WIDTH, 8 + 8 + 16)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH + 16 + 7, 2 * _WIDTH), nn.SiLU(), nn.Linear(2 * _WIDTH, _WIDTH))

    def _same_segment(self, h: Tensor, belief: Tensor, query: Tensor, key: Tensor, inputs: _TokenInputs) -> Tensor:
        """Return the probability (batch, TOKENS, TOKENS) that two tokens share a segment."""
        on_belief, on_own, on_previous, on_norm, on_prior, row_bias, column_bias = self.logit_gates(h).split(1, -1)
        ones = torch.ones_like(row_bias)
        terms = [  # The logit is the sum of these dot products, each between a row's vector and a column's.
            (_AGREEMENT_SCALE * ((on_belief + 0.3) * belief + (on_own + 0.3) * inputs.own_belief), belief),
            (_AGREEMENT_SCALE * on_previous * inputs.previous, inputs.previous),
            (0.3 * query, key),
            (3 * row_bias + _AGREEMENT_SCALE * on_norm * belief.square().sum(-1, True), ones),
            (ones, 3 * column_bias),
        ]
        rows, columns = (torch.cat(side, -1) for side in zip(*terms, strict=True))
        logits = torch.baddbmm((1 + on_prior) * inputs.prior, rows, columns.mT)
        return logits.clamp_(min=-30).sigmoid()  # The clamp avoids slow denormal numbers.

    def forward(self, hidden: Tensor, belief: Tensor, inputs: _TokenInputs) -> tuple[Tensor, Tensor]:
        """Return the tokens' next hidden state and belief."""
        h, sizes = self.norm(hidden), inputs.sizes
        query, key, value = self.query_key_value(h).split([8, 8, 16], -1)
        summands = torch.cat([inputs.evidence, sizes * belief, sizes * value, sizes], -1)
        sums = self._same_segment(h, belief, query, key, inputs) @ summands
        evidence, belief_sum, value_sum, group_size = sums.split([BITS, BITS, 16, 1], -1)
        group_size = group_size + 0.1
        group_belief, pooled = belief_sum / group_size, evidence.tanh()

        others = pooled, group_belief, inputs.own_belief, inputs.previous, belief
        agreements = [_agreement(pooled, pooled), *(_agreement(other, group_belief) for other in others)]
        hidden = hidden + self.mlp(torch.cat([h, value_sum / group_size, group_size.log() / 3, *agreements], -1))
        on_pooled, on_group, on_own, on_previous = self.belief_gates(self.out_norm(hidden)).split(1, -1)
        from_group = 0.7 * on_pooled.exp() * evidence + 2 * on_group * group_belief
        return hidden, (from_group + on_own * inputs.evidence + on_previous * inputs.previous).tanh()


class Denoiser(nn.Module):
    """Predicts the noise in latents of the shape (batch, CELLS, BITS), with self-conditioning."""

    alpha_bar: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("alpha_bar", torch.tensor(scaled_linear(), dtype=torch.float32), persistent=False)
        self.time = nn.Sequential(nn.Linear(16, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
        self.stem = nn.Linear(7, _WIDTH)
        self.layers = nn.ModuleList(_GroupingLayer() for _ in range(_LAYERS))
        self.norm, self.token_bias, self.cell_gates = nn.LayerNorm(_WIDTH), _gates(1), _gates(8)

    def forward(self, x: Tensor, t: Tensor, condition: Condition, x0_prev: Tensor) -> Tensor:
        a = self.alpha_bar[t].view(-1, 1, 1)
        x0 = LATENT_SCALE * (self.bit_logits(x, t, condition, x0_prev) / 2).tanh()
        return (x - a.sqrt() * x0) / (1 - a).sqrt()

    def bit_logits(self, x: Tensor, t: Tensor, condition: Condition, x0_prev: Tensor) -> Tensor:
        """Return the log-odds that each clean bit is positive, in the shape of `x`."""
        a = self.alpha_bar[t].view(-1, 1, 1)
        evidence, previous = x * (a.sqrt() * LATENT_SCALE / (1 - a)), (x0_prev / LATENT_SCALE).clamp(-1, 1)
        both = torch.cat([evidence, previous], -1)
        hidden, belief = self._token_beliefs(both, a, condition)

        # Each cell takes its code from the tokens that are near it in the embedding, or whose code it agrees with.
        cells, tokens, sizes = condition.cells[..., 1:], condition.tokens[..., 1:], condition.token_sizes
        gates = self.cell_gates(hidden).gather(1, condition.token_of_cell[..., None].expand(-1, -1, 8))
        on_distance, on_evidence, on_nearby, on_previous, on_nearby_previous, *out_gates = gates.split(1, -1)
        nearby, nearby_previous = to_cells(F.avg_pool2d(to_grid(both), 3, 1, 1)).split(BITS, -1)
        code = (1 + on_evidence) * evidence + on_nearby * nearby
        code = code + _AGREEMENT_SCALE * (on_previous * previous + on_nearby_previous * nearby_previous)
        sharpness = on_distance.exp()
        closeness = condition.tokens[..., :1] - tokens.square().sum(-1, True)
        bias = self.token_bias(hidden) + sizes.clamp(min=1).log() / 2 - 100 * (sizes == 0)
        queries = torch.cat([2 * sharpness * cells, sharpness, code, torch.ones_like(sharpness)], -1)
        taken = (queries @ torch.cat([tokens, closeness, belief, bias], -1).mT).softmax(-1) @ belief

        out_taken, out_evidence, out_nearby = out_gates
        return 2 * (
            out_taken.exp() * torch.atanh(0.998 * taken) + (out_evidence + 0.3) * evidence + out_nearby * nearby
        )

    def _token_beliefs(self, evidence_and_previous: Tensor, a: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        """Return each token's hidden state and belief after the last layer."""
        evidence, previous = sum_by_token(evidence_and_previous, condition.token_of_cell).split(BITS, -1)
        sizes, prior = condition.token_sizes, pair_logits(condition.tokens, condition.tokens).clamp(min=-25)
        previous, own = previous / sizes.clamp(min=1), evidence.tanh()
        pooled, group_size = (prior.sigmoid() @ torch.cat([evidence, sizes], -1)).split([BITS, 1], -1)
        belief = (0.7 * pooled).tanh()

        pairs = (own, own), (previous, previous), (belief, belief), (belief, previous)
        features = [sizes.clamp(min=1).log() - 2, condition.tokens[..., :1] / 2, (group_size + 0.1).log() / 3]
        phase = torch.logit(a) * 2.0 ** torch.linspace(-3, 1.5, 8, device=a.device)
        hidden = self.stem(torch.cat([*features, *(_agreement(*pair) for pair in pairs)], -1))
        hidden = hidden + self.time(torch.cat([phase.sin(), phase.cos()], -1))
        inputs = _TokenInputs(evidence, own, previous, sizes, prior)
        for layer in self.layers:
            hidden, belief = layer(hidden, belief, inputs)
        return self.norm(hidden), belief
