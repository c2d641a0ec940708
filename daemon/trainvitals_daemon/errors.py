import os

from trainvitals.protocol.settings import SettingsError


class UserError(Exception):
    """Something the user can put right. The message is one line."""


class AddressError(UserError):
    """The metrics address is taken, or not this machine's."""


EXPECTED = (UserError, SettingsError, OSError)


def explain(error: Exception) -> str:
    if not isinstance(error, OSError):
        return f"trainvitals: {error}"
    where = f": {os.fsdecode(error.filename)}" if error.filename else ""
    return f"trainvitals: {error.strerror or error}{where}"
