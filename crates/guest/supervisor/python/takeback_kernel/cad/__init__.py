"""The kernel's half of the CAD tools.

The server calls these modules' functions with JSON arguments, and gets back JSON, or a pair of
JSON and bytes. Importing `start` turns the tools on.
"""


class CadError(Exception):
    """A mistake in a request. Its message is the whole reply."""
