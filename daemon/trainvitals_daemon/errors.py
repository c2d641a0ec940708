class UserError(Exception):
    """Something the user can put right. The message is one line."""


class AddressError(UserError):
    """The metrics address is taken, or not this machine's."""
