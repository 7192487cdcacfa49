"""An engine of several ranks, which looks like one loop from outside."""
