"""The two peers, and the settings among which a comparison looks for their best."""

import shlex
from dataclasses import dataclass
from pathlib import Path

LLAMA = "llama.cpp"
IK = "ik_llama.cpp"
# Neither may keep prompts from one request to the next. ik_llama.cpp is also told so in each request.
_COMMON_FLAGS = {
    LLAMA: "--no-cache-prompt --cache-ram 0 --offline --no-ui",
    IK: "--cache-ram 0 --log-disable --jinja",  # the last makes it use the model's own chat template
}
REQUEST_FIELDS = {"cache_prompt": False}


@dataclass(frozen=True, slots=True)
class Setting:
    peer: str
    flags: str = ""  # DRAFT stands for the draft's GGUF file

    @property
    def name(self) -> str:
        return f"{self.peer} `{self.flags.replace(' -md DRAFT', '')}`" if self.flags else self.peer

    @property
    def speculates(self) -> bool:
        return "--spec" in self.flags

    def command(self, server: Path, model: Path, threads: int, slots: int, context: int, draft: str = "") -> list[str]:
        """Return the command that starts this peer's `server`, with `context` tokens for each slot."""
        command = [str(server), "--model", str(model), "--threads", str(threads), "--parallel", str(slots)]
        command += ["--ctx-size", str(slots * context), *_COMMON_FLAGS[self.peer].split()]
        return command + [draft if word == "DRAFT" else word for word in shlex.split(self.flags)]


_IK_FLAGS = "-rtr -thp -mqkv"
SETTINGS = (
    Setting(IK, _IK_FLAGS),
    Setting(IK, f"{_IK_FLAGS} -fa off"),
    Setting(IK, "-thp -mqkv"),
    Setting(LLAMA),
    Setting(IK, f"{_IK_FLAGS} -md DRAFT --spec-type draft:n_max=3,p_min=0"),
    Setting(IK, f"{_IK_FLAGS} -fa off -md DRAFT --spec-type draft:n_max=3,p_min=0"),
    Setting(IK, f"{_IK_FLAGS} -md DRAFT --spec-type draft:n_max=7,p_min=0.5"),
    Setting(LLAMA, "--spec-type draft-simple -md DRAFT --spec-draft-n-max 7 --spec-draft-p-min 0.5"),
)
