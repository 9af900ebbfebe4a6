"""The error that ends the `plait` command."""


class Fatal(Exception):
    """It is printed as one line, without a traceback."""
