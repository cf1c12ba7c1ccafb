"""The form of the ids and groups that follow an imported episode's content."""

#: Ends each such id, and so tells it from a random one and from those of earlier releases.
_MARK = "c011ec"
_DIGITS = 26
#: The first digits, which equal episodes of one source share.
_SHARED = 18
#: Half of a group stands for the actions, and half for the observations that are no pictures.
ACTIONS, STATES = slice(0, 16), slice(16, 32)
NO_STATES = "0" * 16


def content_id(digest: str, earlier: int) -> str:
    """`digest` is hexadecimal, and `earlier` counts the equal episodes before this one."""
    if earlier:
        digest = f"{int(digest[:_DIGITS], 16) ^ earlier:0{_DIGITS}x}"
    return digest[:_DIGITS] + _MARK


def is_content_id(key: str) -> bool:
    """Two episodes with one such id are the same, wherever they stand and whatever their dates."""
    return len(key) == _DIGITS + len(_MARK) and key.endswith(_MARK)


def content_of(key: str) -> str:
    """What the ids of equal episodes have in common."""
    return key[:_SHARED]
