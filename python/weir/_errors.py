"""Weir's exceptions. Each carries a sentence with the cause and the cure."""


class Error(Exception):
    """Any failure of Weir's."""

    #: The `WEIR_ERR_*` code that the C API gives for the same failure.
    code: int = -1


class InvalidArgument(Error, ValueError):
    """An argument or a setting is wrong, or the memory overlaps a region."""


class LimitReached(Error):
    """A queue, a table or a notice would pass its limit."""


class NotRegistered(Error):
    """The local region is closed, or was closed under the transfer."""


class Refused(Error):
    """The peer has not registered the remote range, or keeps it to itself."""


class PeerError(Error, ConnectionError):
    """The peer cannot be reached, keeps this engine out, or was lost under the transfer."""


class Timeout(Error, TimeoutError):
    """The call ran out of time, and was stopped."""


class Cancelled(Error):
    """The transfer was cancelled, or the engine is closed."""


class Mismatch(Error):
    """`WEIR_VERIFY` found different bytes at the two ends of the transfer."""


BY_CODE: dict[int, type[Error]] = {
    -1: InvalidArgument,
    -2: LimitReached,
    -3: NotRegistered,
    -7: InvalidArgument,
    -102: PeerError,
    -1001: Refused,
    -1002: Timeout,
    -1004: Cancelled,
    -1005: PeerError,
    -1007: Mismatch,
}
