"""The Python side of takeback: IPython, driven by the supervisor. Private to takeback."""
