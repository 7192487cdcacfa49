"""Other servers' flags. Each is another name for one of Tercel's, is ignored with a warning, or is refused.

docs/sglang-compatibility.md and docs/cli.md list the same flags, and a test keeps them equal.
"""

from tercel.protocol.foreign_flags import llama_cpp, sglang, vllm
from tercel.protocol.foreign_flags.table import by_name

ALIASES = sglang.ALIASES | vllm.ALIASES | llama_cpp.ALIASES
FOREIGN_FLAGS = (
    by_name(sglang.REFUSED, sglang.IGNORED)
    | by_name(vllm.REFUSED, vllm.IGNORED)
    | by_name(llama_cpp.REFUSED, llama_cpp.IGNORED)
)
# Alias -> its values that leave the choice to the server, as Tercel's default does.
AUTOMATIC_VALUES = vllm.AUTOMATIC_VALUES | llama_cpp.AUTOMATIC_VALUES
