"""Imported into the clean start, so that no reset or throw-away copy imports anything again."""

import builtins

from . import booleans, cells, export, features, holes, importing, library, measure, model, scene

__all__ = ["export", "features", "holes", "importing", "library", "measure", "scene"]

# As builtins, they outlive `del` and `%reset`, and are not listed among the user's variables.
vars(builtins).update(show=model.show, get_object=model.get_object)
booleans.watch()
cells.watch()
