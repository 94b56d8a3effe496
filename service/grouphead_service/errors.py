"""The errors of talking to a coordinator. A wrong request raises the engine's `InputError`."""

from grouphead.errors import GroupheadError, InputError


class ServiceError(GroupheadError):
    """The coordinator could not do what was asked."""


class UnreachableError(ServiceError):
    """The coordinator did not answer."""


class ListenError(ServiceError):
    """A server could not have its address."""


class DeniedError(ServiceError):
    """The token is unknown, or does not allow the call."""


class NotFoundError(ServiceError):
    """There is no such job, file, token or host."""


class BusyError(ServiceError):
    """The coordinator has no room for this now."""


class StaleAttemptError(ServiceError):
    """The attempt is over, or is being ended."""


class StateError(InputError):
    """The job, token or host is not in a state that allows this."""


class TakenError(InputError):
    """Something else has this key, name or device."""
