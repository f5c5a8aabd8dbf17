"""Imported into the clean start, so that no reset or throw-away copy imports anything again."""

import builtins

from . import booleans, cells, export, features, holes, importing, library, measure, model, scene

__all__ = ["export", "features", "holes", "importing", "library", "measure", "scene"]

# As a builtin, `show` outlives `del` and `%reset`, and is not listed among the user's variables.
vars(builtins)["show"] = model.show
booleans.watch()
cells.watch()
