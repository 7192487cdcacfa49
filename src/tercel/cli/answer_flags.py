"""The system message and sampling flags that `tercel generate` and `tercel chat` share."""

from dataclasses import dataclass
from typing import Any

from tercel.core.config import as_option, flag
from tercel.core.errors import LoadError, RequestError
from tercel.core.request import SamplingParams

# Flag -> its name in `SamplingParams`.
_SAMPLING = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "seed": "sampling_seed",
}


@dataclass(slots=True)
class AnswerFlags:
    system: str | None = flag(None, "A system message, for each chat that has none.")
    temperature: float | None = flag(None, "0 is greedy. Default: the model's, or 1.")
    top_p: float | None = flag(None, "Default: the model's, or 1.")
    top_k: int | None = flag(None, "Default: the model's, or -1 for no limit.")
    min_p: float | None = flag(None, "Default: the model's, or 0.")
    seed: int | None = flag(None, "Makes sampling repeatable.")

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            try:
                SamplingParams(**{_SAMPLING[name]: value})
            except RequestError as error:
                raise LoadError(f"{as_option(name)}: {error}") from None

    def sampling(self) -> dict[str, Any]:
        """The sampling flags that were given, under the names of `SamplingParams`."""
        return {_SAMPLING[name]: value for name, value in self._given().items()}

    def with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self.system is None or (messages and messages[0]["role"] == "system"):
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAMPLING if getattr(self, name) is not None}
