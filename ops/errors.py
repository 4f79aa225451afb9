"""The errors that every layer may raise for the user to read."""


class SetupError(Exception):
    """The config, device, model or input cannot be used. The message names the cause and the cure (exit status 2)."""


class OutOfMemory(SetupError):
    """An accelerator's memory is full. A caller that can do with less may try again."""
