"""A head that learns: it distils the target's distribution over several unrolled draft steps."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from tercel.core.errors import TercelError
from tercel.loader.checkpoint import Checkpoint
from tercel.models.config import ModelConfig
from tercel.models.eagle import Eagle3Head, HeadConfig, Vocabulary
from tercel.training.batches import ROWS, Rows
from tercel.training.corpus import ANSWER, GIVEN
from tercel.training.init import OUTPUT_MAP, head_shape, initialise
from tercel.training.recipes import Recipe
from tercel.training.unrolled import Chains, TorchMatrix, TrainableWeights, UnrolledBackend

_SAMPLED_TOKENS = 2560  # the sampled softmax's size; above ROWS, so that every label of a batch fits
_TEACHER_TEMPERATURE = 0.8
MEASURED_STEPS = 4
_SCORED_AT_ONCE = 256


class Acceptance(NamedTuple):
    """How well a head drafts the held-out greedy answers."""

    tokens: int
    first: float  # the head's best guess was the next token
    top_four: float
    chain: float  # tokens per target pass with a chain of `MEASURED_STEPS` drafts


class Student:
    """A head in training.

    The target's LM head stays frozen behind a learnt square map, so rare tokens need no examples of their own.
    """

    def __init__(
        self, config: HeadConfig, target: ModelConfig, checkpoint: Checkpoint, device: torch.device, recipe: Recipe
    ) -> None:
        self.config = config
        self._shape = head_shape(target, recipe)
        self._chains = recipe.chains
        self.device = device
        self.dtype = _fastest_format(device)
        self._embedding = _read(checkpoint, "model.embed_tokens.weight", target)
        lm_head = self._embedding if target.tied_embeddings else _read(checkpoint, "lm_head.weight", target)
        lm_head = lm_head.mul(target.logit_scale)
        # Subtracting the mean row leaves the softmax unchanged, and keeps the logits small enough for bf16.
        self._lm_head = (lm_head - lm_head[:: len(lm_head) // 8192 + 1].float().mean(0).bfloat16()).to(device)
        self.weights = TrainableWeights(UnrolledBackend(device, self.dtype))
        embedding = TorchMatrix(self._embedding.to(device))
        # `_lm_head` computes the logits, so the head never reads the LM head that it is given.
        self.head = Eagle3Head(self.weights.for_head(), config, Vocabulary(embedding, head=embedding))
        self._output_map = self.weights.matrix({OUTPUT_MAP: target.hidden_size}, target.hidden_size).weight

    def initialise(self, sample: Sequence[Rows]) -> None:
        features = torch.cat([rows.features[1:][rows.before[1:] > 0] for rows in sample])
        tokens = torch.cat([rows.tokens[:-1][rows.before[1:] > 0] for rows in sample])
        initialise(self.weights.tensors, self._shape, self._embedding, self._lm_head.cpu(), features, tokens)

    def backward(self, rows: Rows, frequencies: Tensor) -> float:
        """Fill the gradients. Returns the first step's cross-entropy with the tokens that really came."""
        tokens, offsets, labels = (part.to(self.device) for part in _sample_tokens(rows.labels, frequencies))
        rows = rows.to(self.device)
        lm_head = self._lm_head[tokens].to(self.dtype)
        offsets = offsets.to(self.dtype)
        teacher_logits = torch.addmm(offsets, rows.teacher.to(self.dtype), lm_head.T, alpha=1 / _TEACHER_TEMPERATURE)
        teacher = teacher_logits.softmax(1)
        del teacher_logits
        path_probs = torch.ones(ROWS, device=self.device)  # the probability that the head gave each chain's tokens
        outputs = []
        gradients = []
        loss = 0.0
        for step, (origins, output) in enumerate(self.unroll(rows, self._chains, path_probs)):
            at = (origins + step).clamp(max=ROWS - 1)
            counted = (rows.after[origins] >= step) & (rows.sources[at] != GIVEN)
            with torch.no_grad():
                probabilities = torch.addmm(offsets, output, lm_head.T).softmax(1)
                label_probs = probabilities.gather(1, labels[at, None])[:, 0].float()
                path_probs[origins] *= torch.where(counted, label_probs, 0)
                # The cross-entropy's gradient is computed directly, so that autograd keeps no tensors of logits.
                gradient = probabilities.sub_(teacher.index_select(0, at) if step else teacher) @ lm_head
            outputs.append(output)
            gradients.append(gradient * counted[:, None])
            if step == 0:
                loss = -float(label_probs[counted].clamp(min=1e-9).log().mean())
        torch.autograd.backward(outputs, [gradient / ROWS for gradient in gradients])
        return loss

    def unroll(
        self, rows: Rows, counts: Sequence[int], path_probs: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each draft step, the rows whose chains are continued and the input of the target's LM head.

        Step i continues the `counts[i]` likeliest chains. The caller may update `path_probs` between steps.
        """
        everything = torch.arange(ROWS, device=self.device)
        chains = Chains(everything - rows.before, rows.positions, everything)
        states = torch.as_tensor(self.head.fuse_separate(rows.features.to(self.dtype).chunk(len(self.config.taps), 1)))
        for step, count in enumerate(counts):
            if step:
                kept = (
                    everything if path_probs is None else path_probs[chains.origins].topk(count).indices.sort().values
                )
                chains = chains.continued(kept)
                states = states.index_select(0, kept)
            tokens = rows.tokens[(chains.origins + step).clamp(max=ROWS - 1)]
            states = torch.as_tensor(self.head.advance(tokens, states, [chains]))
            yield chains.origins, states @ self._output_map.T

    @torch.no_grad()
    def measure(self, batches: Iterable[Rows], vocabulary: Tensor) -> Acceptance | None:
        vocabulary = vocabulary.to(self.device)
        lm_head = self._lm_head[vocabulary].to(self.dtype)
        tokens = 0
        first = 0
        top_four = 0
        passes = 0
        for batch in batches:
            rows = batch.to(self.device)
            answers = rows.sources == ANSWER
            alive = answers.clone()
            accepted = torch.zeros_like(rows.labels)
            for step, (origins, output) in enumerate(self.unroll(rows, [ROWS] * MEASURED_STEPS)):
                at = (origins + step).clamp(max=ROWS - 1)
                alive &= (rows.after >= step) & answers[at]
                parts = output[alive].split(_SCORED_AT_ONCE)
                guesses = torch.cat([(part @ lm_head.T).topk(min(4, len(lm_head))).indices for part in parts])
                hits = vocabulary[guesses] == rows.labels[at][alive, None]
                if step == 0:
                    tokens += len(hits)
                    first += int(hits[:, 0].sum())
                    top_four += int(hits.sum())
                alive[alive.clone()] = hits[:, 0]
                accepted += alive
            passes += _count_passes(answers.tolist(), accepted.tolist())
        return Acceptance(tokens, first / tokens, top_four / tokens, tokens / passes) if tokens else None

    def export(self, vocabulary: Tensor) -> dict[str, Tensor]:
        """Return the head's tensors in SpecForge's layout, which SGLang loads."""
        tensors = {name.replace("layers.0.", "midlayer."): value.cpu() for name, value in self.weights.tensors.items()}
        output_map = tensors.pop(f"{OUTPUT_MAP}.weight")
        tensors["lm_head.weight"] = self._lm_head.cpu()[vocabulary].to(self.dtype) @ output_map
        tensors = {name: value.to(torch.bfloat16, copy=True) for name, value in tensors.items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise TercelError("training diverged: the head's weights are not finite")
        included = torch.zeros(len(self._lm_head), dtype=torch.bool).index_fill_(0, vocabulary, True)
        return tensors | {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": included}


def token_frequencies(counts: Tensor) -> Tensor:
    """Smooth the counts with a prior for seldom seen tokens. Tokenizers roughly number tokens from frequent to rare."""
    prior = 1 / (torch.arange(len(counts)) + 1000)
    return counts + prior * (len(counts) / prior.sum())


def _sample_tokens(labels: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sample the tokens of a sampled softmax: all the labels, and others by priority sampling on their frequencies.

    Returns the tokens, an offset for each token's logit, and each label's index among the tokens.
    A token that had one chance in n of being drawn gets the offset log n, so the softmax's sum is right on average.
    """
    weights = frequencies.index_fill(0, labels, torch.inf)
    drawn = weights / torch.rand_like(weights).clamp(min=1e-9)
    priorities, tokens = drawn.topk(min(_SAMPLED_TOKENS + 1, len(weights)))
    threshold = priorities[-1] if len(weights) > _SAMPLED_TOKENS else 0.0
    tokens = tokens[:_SAMPLED_TOKENS].sort().values
    return tokens, (threshold / weights[tokens]).clamp(min=1).log(), torch.searchsorted(tokens, labels)


def _count_passes(answers: list[bool], accepted: list[int]) -> int:
    """Count the target passes that the answers would take, given the drafts accepted after each row."""
    passes = 0
    row = 0
    while row < len(answers):
        passes += answers[row]
        row += 1 + accepted[row]
    return passes


def _fastest_format(device: torch.device) -> torch.dtype:
    """Choose bf16 where the hardware has it. It is several times faster there, and far slower elsewhere."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16")) else torch.float32


def _read(checkpoint: Checkpoint, name: str, target: ModelConfig) -> Tensor:
    array = checkpoint.find(name, (target.vocab_size, target.hidden_size)).read()
    return torch.from_numpy(array.astype(ml_dtypes.bfloat16).view(np.int16)).view(torch.bfloat16)
