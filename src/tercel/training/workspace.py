"""The output folder. While a run lasts, its `unfinished` subfolder holds all that is needed to resume."""

import fcntl
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save
from torch import Tensor

from tercel.core.errors import TercelError
from tercel.loader.hub import SAFETENSORS, read_json
from tercel.training.files import write_atomically


@dataclass(slots=True)
class Progress:
    seconds: float = 0.0
    generation_seconds: float = 0.0
    generated_tokens: int = 0
    steps: int = 0


class Workspace:
    """`identity` is what a run must share with the interrupted one in order to resume it."""

    def __init__(self, out: Path, identity: Mapping[str, Any]) -> None:
        self.out = out
        self.folder = out / "unfinished"
        self._identity = dict(identity)
        self._record = self.folder / "progress.json"
        self._state = self.folder / "optimizer.safetensors"
        self.progress = Progress()

    def __enter__(self) -> Self:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.out, os.O_RDONLY)
        except OSError as error:
            raise TercelError(f"cannot use {self.out} as the output folder: {error.strerror}") from None
        try:
            self._claim()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def save_progress(self) -> None:
        write_atomically(self._record, json.dumps(self._identity | {"progress": asdict(self.progress)}).encode())

    def save_state(self, state: dict[str, Tensor]) -> None:
        write_atomically(self._state, save(state))
        self.save_progress()

    def read_state(self) -> dict[str, Tensor] | None:
        return load_file(self._state) if self._state.exists() else None

    def finish(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        """config.json comes last, so that a folder which has one holds a whole head."""
        write_atomically(self.out / SAFETENSORS, save(tensors, metadata={"format": "pt"}))
        write_atomically(self.out / "config.json", json.dumps(config, indent=2).encode() + b"\n")
        shutil.rmtree(self.folder)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TercelError(f"another run is writing to {self.out}") from None
        if self._record.exists():
            record = read_json(self._record)
            for key, value in self._identity.items():
                if record.get(key) != value:
                    raise TercelError(
                        f"{self.out} holds an interrupted run with a different {key}; "
                        f"repeat that run's command, or delete {self.folder}"
                    )
            self.progress = Progress(**record["progress"])
        elif any(self.out.iterdir()):
            raise TercelError(f"{self.out} is not empty; give --out a new folder")
        else:
            try:
                self.folder.mkdir()
            except OSError as error:
                raise TercelError(f"cannot write to {self.out}: {error.strerror}") from None
            self.save_progress()
