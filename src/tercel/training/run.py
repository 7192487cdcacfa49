"""One run of `tercel train`: the target writes conversations, then the head learns from them, until the time is up."""

import gc
import random
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from tercel.backends import create_backend
from tercel.core.config import EngineConfig
from tercel.core.errors import TercelError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle.config import parse_head_config
from tercel.loader.eagle.stamp import make_stamp
from tercel.loader.source import metadata_folder
from tercel.loader.tying import settle_tying
from tercel.text.chat_template import ChatTemplate
from tercel.text.tokenizer import Tokenizer
from tercel.training.batches import ROWS, as_rows, pack, training_batches
from tercel.training.budget import plan_budget, usable_disk
from tercel.training.corpus import Corpus
from tercel.training.generation import Recorder
from tercel.training.init import head_config
from tercel.training.optimizer import Optimizer
from tercel.training.prompts import FilePrompts, PromptSource, SyntheticPrompts
from tercel.training.recipes import Recipe, suitable_recipes
from tercel.training.settings import TrainingSettings
from tercel.training.student import Acceptance, Student, token_frequencies
from tercel.training.workspace import RUN_FORMAT_VERSION, Progress, Workspace, recorded_identity

_GENERATION_SHARE = {"cpu": 0.6, "cuda": 0.95}  # of the time; the engine runs on the CPU in both cases
_WARM_UP_STEPS = 10
_SAVE_SECONDS = 30.0
_EXIT_SECONDS = 3.0  # for Python to start and end, which the clock does not see
_MEASUREMENTS = 12  # in a run's time, at most


class Report(NamedTuple):
    progress: Progress
    loss: float | None = None  # while training
    acceptance: Acceptance | None = None  # when it has just been measured


class Run:
    """One training run. Setting `interrupted` saves the run and ends it."""

    def __init__(self, name: str, folder: Path, out: Path, settings: TrainingSettings) -> None:
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise TercelError("--device cuda needs a GPU and a CUDA build of PyTorch")
        self.settings = settings
        self.interrupted = threading.Event()
        self._checkpoint = Checkpoint(folder)
        self._target = settle_tying(self._checkpoint, read_config(folder))
        self._stamp = make_stamp(name, self._checkpoint)
        self._threads = create_backend("cpu", settings.threads).threads
        self._recipe = self._choose_recipe(out)
        self._config = head_config(self._target, self._recipe)
        self._head = parse_head_config(self._config, "EAGLE3", (), self._target, out / "config.json")
        self._total = 60 * settings.minutes
        self._generation_total = self._total * _GENERATION_SHARE[settings.device]
        self.budget = plan_budget(settings, self._target, self._recipe, self._generation_total)
        self._prompts = self._read_prompts(metadata_folder(folder))
        identity = {
            "format version": RUN_FORMAT_VERSION,
            "model": self._stamp["target_digest"],
            "head shape": self._config,
            "--prompts": self._prompts.digest,
            "--seed": settings.seed,
        }
        self._workspace = Workspace(out, identity)

    def complete(self, report: Callable[[Report], None], started: float) -> bool:
        """Run until the time is up, which counts from `started` on `time.monotonic`. Returns False if interrupted."""
        self._report = report
        self._ticked = started
        torch.set_num_threads(self._threads)
        with self._workspace as workspace:
            self._progress = workspace.progress
            corpus = Corpus(workspace.folder, self.budget.corpus_bytes, self._target.vocab_size)
            corpus.budget = usable_disk(workspace.folder, corpus.budget, corpus.bytes)
            # The loop repeats only if --max-disk-gb holds less than the target can write in its time.
            while not self.interrupted.is_set():
                if self._generation_is_due(corpus) or not corpus.training:
                    self._generate(corpus)
                    gc.collect()  # the engine's memory, before the student needs it
                if not self.interrupted.is_set() and self._train(corpus):
                    return True
        return False

    def _generate(self, corpus: Corpus) -> None:
        # The context length is left alone, since a shorter one would change a LongRoPE target's factors.
        config = EngineConfig(
            str(self._checkpoint.path),
            device="cpu",
            threads=self._threads,
            # A large batch is bound by arithmetic, which int8 about halves, and the states hardly change.
            quantization="int8",
            disable_weight_cache=True,  # the cache would lie outside --max-disk-gb
            max_total_tokens=self.budget.pool_tokens,
            max_running_requests=self.budget.conversations,
            max_mamba_cache_size=self.budget.states,
            speculative_algorithm="NONE",
        )
        progress = self._progress
        saved = self._progress.seconds
        written = 0 if progress.steps else corpus.bytes
        recorder = Recorder(
            config, (*self._head.taps, self._target.num_layers), self._target.hidden_size, self._prompts
        )
        earlier_tokens = progress.generated_tokens

        def go_on() -> bool:
            nonlocal saved
            progress.generation_seconds += self._tick()
            progress.generated_tokens = earlier_tokens + recorder.written_tokens
            self._report(Report(progress))
            if progress.seconds > saved + 2:
                saved = progress.seconds
                self._workspace.save_progress()
            due = progress.generation_seconds < self._generation_total and progress.seconds < self._total
            nothing_yet = not corpus.training and recorder.written_tokens < 64
            return (due or nothing_yet) and written < corpus.budget and not self.interrupted.is_set()

        for number, conversation in recorder.record(corpus.next_number, self.settings.seed, go_on):
            written += corpus.add(number, conversation)
        self._workspace.save_progress()
        if not corpus.training and not self.interrupted.is_set():
            raise TercelError(f"the target wrote nothing to learn from; check that {corpus.folder} has free space")

    def _train(self, corpus: Corpus) -> bool:
        """Train until the time is up, and write the head. Returns False if interrupted, or if generation is due."""
        progress = self._progress
        workspace = self._workspace
        hidden = self._target.hidden_size
        seed = self.settings.seed + progress.steps
        torch.manual_seed(seed)
        batches = training_batches(corpus, hidden, random.Random(seed))
        student = Student(self._head, self._target, self._checkpoint, torch.device(self.settings.device), self._recipe)
        state = workspace.read_state()
        if state is None:
            student.initialise(list(islice(batches, 4)))
        optimizer = Optimizer(student.weights.parameters, self._recipe)
        if state is not None:
            optimizer.restore(state)
        del state
        frequencies = token_frequencies(corpus.token_counts)
        vocabulary = frequencies.topk(min(self.settings.draft_vocab_size, len(frequencies))).indices.sort().values

        def measure() -> Acceptance | None:
            return student.measure(pack(as_rows(corpus.read(n), hidden) for n in corpus.held_out), vocabulary)

        # Measuring costs about as much as a training step for each held-out batch.
        closing_steps = 3 + sum(len(corpus.read(number).tokens) for number in corpus.held_out) / ROWS
        step_seconds: deque[float] = deque(maxlen=5)  # the median is used, so that one stall does not end the run
        self._tick()
        saved = progress.seconds
        measured = progress.seconds
        closing_seconds = 0.0
        while self._trained_share(closing_seconds) < 1 or not progress.steps:
            if self.interrupted.is_set() or (progress.steps and self._generation_is_due(corpus)):
                workspace.save_state(optimizer.state)
                return False
            loss = student.backward(next(batches), frequencies)
            progress.steps += 1
            optimizer.step(_learning_rate(progress.steps, self._trained_share(closing_seconds)))
            step_seconds.append(self._tick())
            closing_seconds = closing_steps * statistics.median(step_seconds) + min(_EXIT_SECONDS, self._total / 50)
            acceptance = None
            if progress.seconds > measured + max(self._total / _MEASUREMENTS, 10 * closing_seconds):
                acceptance = measure()
                measured = progress.seconds
            self._report(Report(progress, loss, acceptance))
            if progress.seconds > saved + _SAVE_SECONDS:
                saved = progress.seconds
                workspace.save_state(optimizer.state)
            self._tick()
        acceptance = measure()
        config = self._config | {"draft_vocab_size": len(vocabulary), "tercel": self._stamp}
        workspace.finish(config, student.export(vocabulary))
        self._tick()
        self._report(Report(progress, None, acceptance))
        return True

    def _generation_is_due(self, corpus: Corpus) -> bool:
        """Whether to write more conversations now.

        Once the disk is full, new conversations wait until the old ones have had their share of the training.
        """
        generated = self._progress.generation_seconds / self._generation_total
        in_time = generated < 1 and self._progress.seconds < self._total
        return in_time and (not corpus.full or generated <= self._trained_share(0))

    def _trained_share(self, closing_seconds: float) -> float:
        """The share of the training time that has been used. `closing_seconds` are set aside for finishing the run."""
        progress = self._progress
        allowed = self._total - max(self._generation_total, progress.generation_seconds) - closing_seconds
        return (progress.seconds - progress.generation_seconds) / allowed if allowed > 0 else 1.0

    def _tick(self) -> float:
        """Charge the time since the last call to the run."""
        before = self._ticked
        self._ticked = time.monotonic()
        self._progress.seconds += self._ticked - before
        return self._ticked - before

    def _choose_recipe(self, out: Path) -> Recipe:
        """Choose the best recipe, or the one that an interrupted run began with, since a head's shape cannot change."""
        recipes = suitable_recipes(self._target.hidden_size, self.settings, self._threads)
        begun = recorded_identity(out).get("head shape")
        return next((recipe for recipe in recipes if head_config(self._target, recipe) == begun), recipes[0])

    def _read_prompts(self, folder: Path) -> PromptSource:
        tokenizer = Tokenizer(folder)
        template = ChatTemplate(folder)
        settings = self.settings
        if settings.prompts is None:
            return SyntheticPrompts(tokenizer, template, settings.seed)
        room = min(self._target.context_length, ROWS)
        return FilePrompts(Path(settings.prompts), tokenizer, template, room, settings.seed)


def _learning_rate(steps: int, trained_share: float) -> float:
    """The factor on the learning rates. It warms up, holds for a third of the training time, and then falls."""
    warm_up = min(steps / _WARM_UP_STEPS, 1)
    decay = max(min(1.5 * (1 - trained_share), 1), 0.01)
    return warm_up * decay
