"""Errors whose message is meant for the user, without a traceback."""


class TercelError(Exception):
    """The base of every error that Tercel raises on purpose."""


class LoadError(TercelError):
    """The engine cannot start with these flags, files or this much memory."""


class RequestError(TercelError, ValueError):
    """One request is invalid. It harms no other."""


class RankLost(TercelError):
    """Another rank died or hung. The group cannot go on."""


class InvariantError(TercelError):
    """A size or ownership rule was about to be broken. Always a bug in Tercel."""
