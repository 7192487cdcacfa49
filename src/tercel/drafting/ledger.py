"""What a draft model has really saved, against lookup alone. This bounds the harm that a wrong forecast can do."""

_ALLOWED_LOSS = 0.01  # of the time of the target's passes
_OPENING_STEPS = 1.5  # plain steps that a new draft model may lose before it has saved anything
_STAKE = 0.2  # the share of the balance that one round may risk


class Ledger:
    """An account in seconds. A draft model that saves time builds up a balance, and then never meets these limits."""

    def __init__(self, plain_step: float) -> None:
        self._balance = _OPENING_STEPS * plain_step
        self._loans = 0.0  # spent on long backlogs; not in the balance, or it would stop the drafts that repay it

    def may_draft(self, spent: float) -> bool:
        """Whether a round that has `spent` this much on draft passes may run another."""
        return spent < _STAKE * self._balance

    def may_read(self, seconds: float) -> bool:
        """Whether the model may start on a backlog: a cheap one, or any if the balance covers the earlier loans."""
        return self.may_draft(seconds) or self._balance > self._loans

    def read(self, seconds: float) -> None:
        """Charge the reading of a backlog: to the balance if it is cheap, and otherwise as a loan."""
        if self.may_draft(seconds):
            self._balance -= seconds
        else:
            self._loans += seconds

    def book(self, pass_seconds: float, saved: float) -> None:
        """Add what the model `saved` in a step, and an allowance for losses from the target's `pass_seconds`."""
        self._balance += _ALLOWED_LOSS * pass_seconds + saved
