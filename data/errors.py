"""The one error that users are meant to see."""


class UserError(Exception):
    """A mistake that the user can mend. The command prints it as one line and exits with code 2."""
