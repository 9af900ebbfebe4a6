"""The error of a training run that cannot go on."""


class TrainError(Exception):
    """The message is one line that names the cause."""
