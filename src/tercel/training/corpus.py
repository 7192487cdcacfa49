"""Conversations with the target's hidden states, one file each, within a disk budget."""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from tercel.training.files import write_atomically
from tercel.training.prompts import is_held_out

# Where a token came from.
GIVEN = 0  # the template or a prompt
SYNTHETIC = 1  # the target, writing a user's message
ANSWER = 2  # the target, answering


class Conversation(NamedTuple):
    tokens: torch.Tensor  # [n + 1]
    sources: torch.Tensor  # [n + 1]
    features: torch.Tensor  # [n, width], bf16: the head's taps, then the final state


class Corpus:
    """The conversations on disk. When they exceed the budget, the oldest training conversations are deleted."""

    def __init__(self, folder: Path, budget: int, vocab_size: int) -> None:
        self.folder = folder
        self.budget = budget
        self.training: deque[int] = deque()
        self.held_out: list[int] = []
        self.next_number = 0
        self.bytes = 0
        self._held_out_bytes = 0
        self.full = False  # whether an old conversation has been deleted to make room
        self.token_counts = torch.zeros(vocab_size)  # of what the target wrote in the training conversations
        for number in sorted(int(path.stem) for path in folder.glob("[0-9]*.safetensors")):
            try:
                with safe_open(self._path(number), "pt") as file:
                    self._register(number, file.get_tensor("tokens"), file.get_tensor("sources"))
            except SafetensorError:  # cut short by a power failure
                self._path(number).unlink()

    def add(self, number: int, conversation: Conversation) -> int:
        """Store a conversation if it fits, and return its size in bytes."""
        content = save(conversation._asdict())
        while self.bytes + len(content) > self.budget and self.training:
            oldest = self._path(self.training.popleft())
            self.bytes -= oldest.stat().st_size
            oldest.unlink()
            self.full = True
        crowds_out_training = is_held_out(number) and self._held_out_bytes + len(content) > self.budget // 4
        if self.bytes + len(content) <= self.budget and not crowds_out_training:
            write_atomically(self._path(number), content, durable=False)
            self._register(number, conversation.tokens, conversation.sources)
        return len(content)

    def read(self, number: int) -> Conversation:
        return Conversation(**load_file(self._path(number)))

    def _register(self, number: int, tokens: torch.Tensor, sources: torch.Tensor) -> None:
        size = self._path(number).stat().st_size
        self.bytes += size
        self.next_number = max(self.next_number, number + 1)
        if is_held_out(number):
            self.held_out.append(number)
            self._held_out_bytes += size
        else:
            self.training.append(number)
            self.token_counts += tokens[sources != GIVEN].bincount(minlength=len(self.token_counts))

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.safetensors"
