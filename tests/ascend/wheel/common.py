"""What the driver and its workers share."""

import hashlib
import random

HOST = "127.0.0.1"
MIB = 1 << 20


class Failed(Exception):
    pass


def need(condition, why):
    if not condition:
        raise Failed(why)


def pattern(seed, size):
    """Pseudo-random bytes whose period is prime, so that a misplaced block never matches."""
    unit = random.Random(seed).randbytes(min(size, 65521))
    return (unit * (size // len(unit) + 1))[:size]


def digest(data):
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()
