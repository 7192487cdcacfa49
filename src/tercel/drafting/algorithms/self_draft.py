"""Drafting with a quantised copy of the target, which reads the target's KV and keeps none of its own.

The copy writes the root's slot and the draft slots, and the target's pass then overwrites those that it reads. So the
copy reads no prompt, changes no cache key, and can start drafting in the middle of a request.
"""

from tercel.drafting.algorithms.base import CommittedRows
from tercel.drafting.algorithms.standalone import StandaloneDraft


class SelfDraft(StandaloneDraft):
    def extend(self, rows: CommittedRows) -> None:
        """Do nothing, since the target has already written these rows' KV."""
