"""Counter-based randomness: the noise for a token depends on where it is, never on how the engine got there."""

_MASK = 2**64 - 1


def noise_key(seed: int, choice: int, position: int) -> int:
    """Return the key of the Gumbel noise for the token at this absolute position."""
    return _mix(_mix(seed & _MASK) ^ (choice << 32 | position))


def _mix(value: int) -> int:
    """Scramble 64 bits, as one step of SplitMix64 does."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
