"""The exceptions that the harness tells apart."""


class UsageError(Exception):
    """Nothing can be measured as asked. The message names the cause and the cure."""


class Unsupported(Exception):
    """Raised by a suite's `build` once it has found that the case cannot run here. Give the reason."""


class Wrong(Exception):
    """The case ran, and did not do what it claims."""


class BuildError(UsageError):
    """A stack or a commit cannot be installed."""
