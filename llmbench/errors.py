"""The one exception that users see as a message, with no traceback."""


class UserError(Exception):
    """A mistake in a config, a file or a server's set-up. The message names the cause and the way out."""
