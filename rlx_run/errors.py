"""Every refusal. A message names the cause and, where there is one, the remedy."""

import logging

# Warnings and notices. They are dropped unless the application sets up logging, as the CLI does.
log = logging.getLogger("rlx_run")
log.addHandler(logging.NullHandler())


class RlxError(Exception):
    """A request, a file or a model was refused, or could not be run."""

    exit_status = 1


class UsageError(RlxError):
    """An option is missing, unknown, out of range, or at odds with another."""

    exit_status = 2


class HubUnreachableError(RlxError):
    """The model hub did not answer. The same call may work later."""

    exit_status = 3


class PromptTooLongError(RlxError):
    """A prompt does not fit the context, or the memory for it."""


class ModelError(RlxError):
    """The model itself failed, whatever was asked of it."""


class CutShortError(RlxError):
    """A reply that had to fit a schema or a grammar ran out of tokens first."""

    exit_status = 4
