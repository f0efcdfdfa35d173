"""The account that a command runs as."""

import os


def can_switch_to(user: str) -> bool:
    """Whether this process can start a command as `user`: it is that user, or it is root."""
    import pwd

    try:
        return os.geteuid() in (0, pwd.getpwnam(user).pw_uid)
    except (KeyError, ValueError):
        return False
