"""The prompts of training conversations: what is said to the target, and how much it may write in between."""

import logging
import random
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import xxhash

from tercel.core.errors import RequestError, TercelError
from tercel.text.chat_template import ChatTemplate
from tercel.text.prompt_file import read_prompts
from tercel.text.tokenizer import Tokenizer
from tercel.training import openers

_HELD_OUT = range(1, 96, 6)  # conversation numbers
_ANSWER_TOKENS = 200  # later tokens repeat the earlier ones more and more, and cost more
_LEAST_ROOM = 8  # tokens that a user's prompt must leave for its answer

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Turn:
    """Given tokens, and then a stretch that the target writes: an answer, or a user's message."""

    lead_in: list[int]
    most_tokens: int
    temperature: float
    is_answer: bool = True
    least_tokens: int = 0


class PromptSource(Protocol):
    digest: str | None  # of the user's prompts

    def __call__(self, number: int) -> list[Turn]:
        """Return the turns of a conversation. The same number always gives the same turns."""


def is_held_out(number: int) -> bool:
    """Whether a conversation is answered greedily, and used only for measuring."""
    return number in _HELD_OUT


def _answer(lead_in: list[int], number: int, rng: random.Random) -> Turn:
    return Turn(lead_in, _ANSWER_TOKENS, 0.0 if is_held_out(number) else rng.uniform(0.2, 0.8))


class SyntheticPrompts:
    """Prompts that the target invents. Shown the start of a user's turn, a chat model writes the user's message."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, seed: int) -> None:
        self._tokenizer = tokenizer
        self._seed = seed
        self.digest: str | None = None
        if template.source is None:
            raise TercelError("this model has no chat template to invent prompts from; give --prompts with raw text")
        mark = "\ue000"
        user = {"role": "user", "content": mark}
        assistant = {"role": "assistant", "content": mark}
        try:
            self._before_user, self._after_user = template.render([user]).split(mark)
            _, _, self._between_turns, _ = template.render([user, assistant, user]).split(mark)
        except ValueError as error:
            raise TercelError(f"cannot invent prompts with this chat template ({error}); give --prompts") from None
        words = (tokenizer.token_text(token) for token in sorted(tokenizer.vocabulary().values())[:32768])
        self._topics = [word[1:] for word in words if len(word) > 5 and word[0] == " " and word[1:].isalpha()]

    def __call__(self, number: int) -> list[Turn]:
        rng = random.Random(f"{self._seed} {number}")
        turns = []
        before = self._before_user
        for kinds in (openers.FIRST, openers.FOLLOW_UPS):
            (kind,) = rng.choices(kinds, [kind.weight for kind in kinds])
            before += openers.fill(rng.choice(kind.starts), rng, self._topics)
            end = openers.fill(rng.choice(kind.ends), rng, self._topics)
            if kind.tokens:
                most = rng.randint(*kind.tokens)
                least = most if kind.fills_up else 1
                turns.append(Turn(self._encode(before), most, 0.9, is_answer=False, least_tokens=least))
                before = ""
            turns.append(_answer(self._encode(before + end + self._after_user), number, rng))
            if rng.random() > openers.FOLLOW_UP_CHANCE:
                break
            before = self._between_turns
        return turns

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class FilePrompts:
    """The user's prompts, shuffled and answered over and over. Some are held out, if there are enough."""

    def __init__(self, path: Path, tokenizer: Tokenizer, template: ChatTemplate, room: int, seed: int) -> None:
        self._seed = seed
        prompts = []
        for prompt in read_prompts(path):
            try:
                text = template.render(prompt.messages) if prompt.messages else prompt.prompt or ""
                prompts.append(tokenizer.encode(text, add_special_tokens=not prompt.messages))
            except RequestError as error:
                raise TercelError(f"{path}, line {prompt.line}: {error}") from None
        limit = room - _LEAST_ROOM
        usable = [tokens for tokens in prompts if 0 < len(tokens) <= limit]
        if not usable:
            raise TercelError(f"{path} has no prompt of 1 to {limit} tokens")
        if len(usable) < len(prompts):
            _log.warning(
                "left out %d prompts of %s that are longer than %d tokens", len(prompts) - len(usable), path, limit
            )
        self.digest: str | None = xxhash.xxh3_64_hexdigest(repr(usable).encode())
        random.Random(seed).shuffle(usable)
        held_out = min(len(usable) // _HELD_OUT.step, len(_HELD_OUT))
        if not held_out:
            _log.warning("%s has too few prompts to hold some out, so the acceptance shown will be too high", path)
        self._training = usable[held_out:]
        self._held_out = usable[:held_out] or usable

    def __call__(self, number: int) -> list[Turn]:
        if is_held_out(number):
            prompts = self._held_out
            index = _HELD_OUT.index(number)
        else:
            prompts = self._training
            index = number - bisect_left(_HELD_OUT, number)
        return [_answer(prompts[index % len(prompts)], number, random.Random(f"{self._seed} {number}"))]
