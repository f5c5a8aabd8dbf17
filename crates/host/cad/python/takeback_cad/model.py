"""The named objects and the current shape.

They are plain module state, so whatever takes back the process takes them back too.
"""

import base64
import io
import json
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from build123d import Builder, Color, Compound, Location, Shape
from OCP.BinTools import BinTools, BinTools_FormatVersion
from OCP.TopoDS import TopoDS_Shape
from takeback_kernel.variables import visible

from . import NOTES, CadError, geometry, origins, tool
from .geometry import Json
from .origins import Origin, variable


@dataclass
class Model:
    objects: dict[str, Shape] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    current: Shape | None = None
    last_shown: Shape | None = None
    times_shown: int = 0

    def register(self, name: str | None, shape: Shape, origin: Origin | None = None) -> None:
        if name is not None:
            self.objects[name] = shape
            self.origins[name] = origin or Origin()
            self.origins[name].remember(name)
        self.current = self.last_shown = shape
        self.times_shown += 1

    def follow_variables(self) -> list[str]:
        """Brings up to date each object that follows its variable, and returns their names."""
        followed = []
        for name, origin in self.origins.items():
            if origin.follows and origin.has_changed(name):
                origin.remember(name)
                old, new = self.objects[name], as_shape(variable(name))
                if new is not None and new is not old:
                    self.objects[name] = self.last_shown = new
                    self.current = new if self.current is old else self.current
                    followed.append(name)
        return followed

    def named(self, name: str) -> Shape:
        if name not in self.objects:
            message = f"Unknown object '{name}'. Registered: {list(self.objects)}"
            if as_shape(visible().get(name)) is not None:
                message += f". show({name}, '{name}') registers the variable of that name."
            raise CadError(message)
        shape, origin = self.objects[name], self.origins[name]
        for source in origin.held:
            if origin.has_changed(source) and as_shape(variable(source)) is not shape:
                note = f"Object '{name}' is stale: the variable `{source}` has changed since."
                NOTES[f"{note} To update it, show it again as '{name}'."] = None
        return shape

    def all_named(self) -> dict[str, Shape]:
        return {name: self.named(name) for name in self.objects}

    def find(self, name: str) -> Shape:
        if name:
            return self.named(name)
        if self.current is None:
            raise CadError("No shape in session. Build one with execute first.")
        return self.named(name) if (name := self.name_of(self.current)) else self.current

    def name_of(self, shape: Shape | None) -> str:
        return next((name for name, other in self.objects.items() if other is shape), "")

    def note_left_out(self) -> None:
        """For a tool that takes all the registered objects, in case that misses new work."""
        if self.objects and self.current is not None and self.current not in self.objects.values():
            note = "The current shape is left out, as it is not registered. Use show(shape, name)."
            NOTES[note] = None


MODEL = Model()


def show(shape: object, name: str | None = "shape", *, register: bool = True) -> None:
    """Make a shape the current shape and, unless told not to, register it under a name."""
    name = "shape" if name is None else name
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"show() takes one shape and then its name as text, not {name!r}.")
    found = as_shape(shape)
    if found is None:
        raise TypeError(f"show() needs a shape or a builder with a shape in it, not {shape!r}.")
    if not register:
        return MODEL.register(None, found)
    origin = origins.of_call(sys._getframe(1), name)
    origin.follows = variable(name) is shape or as_shape(variable(name)) is found
    # A variable that is shown under a new name, as in a loop, has been put to a new use.
    for other in MODEL.origins.values():
        for source in [] if other.follows else origin.held.keys() & other.held.keys():
            if other.has_changed(source) and (
                variable(source) is shape or other.call == origin.call
            ):
                del other.held[source]
    MODEL.register(name, found, origin)
    print(f"Registered '{name}': {geometry.headline(found)}")


def get_object(name: str = "") -> Shape:
    """A registered shape, such as a part that was loaded or imported, or else the current one."""
    return MODEL.find(name)


def as_shape(value: object) -> Shape | None:
    if isinstance(value, Builder):
        value = value._obj
    if isinstance(value, list | tuple) and value and all(isinstance(v, Shape) for v in value):
        return Compound(list(value))
    return value if isinstance(value, Shape) else None


@tool
def names() -> list[str]:
    return (["current_shape"] if MODEL.current is not None else []) + list(MODEL.objects)


@tool
def list_objects() -> list[Json]:
    return [
        {"name": name, "volume": geometry.rounded(geometry.volume(s)), **geometry.topology(s)}
        for name, s in MODEL.all_named().items()
    ]


@tool
def describe() -> Json:
    """Each shape also has what tells a moved or turned part from its old self."""
    return _each(lambda shape: {**geometry.describe(shape), **_placement(shape)})


@tool
def overview() -> Json:
    variables = {
        name: {"type": type(value).__name__, "volume": geometry.rounded(geometry.volume(value))}
        for name, value in visible().items()
        if isinstance(value, Shape)
    }
    return {**_each(geometry.describe), "variables": variables}


@tool
def pack() -> str:
    """The geometry alone, as text that another process can `unpack`."""
    current = MODEL.name_of(MODEL.current)
    packed = {
        "objects": {name: _pack(shape) for name, shape in MODEL.objects.items()},
        "current": current or (None if MODEL.current is None else _pack(MODEL.current)),
    }
    return base64.b64encode(zlib.compress(json.dumps(packed).encode(), 1)).decode()


def unpack(text: str) -> None:
    packed = json.loads(zlib.decompress(base64.b64decode(text)))
    objects = {name: _unpack(shape) for name, shape in packed["objects"].items()}
    current = packed["current"]
    MODEL.current = objects[current] if isinstance(current, str) else current and _unpack(current)
    # The variables stay as they are, so the objects must not follow them.
    MODEL.objects, MODEL.origins = objects, {name: Origin() for name in objects}
    for name, origin in MODEL.origins.items():
        origin.remember(name)


def serialize(shape: Shape) -> bytes:
    """Triangles are left out, except from faces that have nothing else."""
    stream = io.BytesIO()
    if shape:
        version = BinTools_FormatVersion.BinTools_FormatVersion_CURRENT
        BinTools.Write_s(shape.wrapped, stream, False, False, version)
    return stream.getvalue()


def _each(entry: Callable[[Shape], Json]) -> Json:
    return {
        "current_shape": None if MODEL.current is None else entry(MODEL.current),
        "objects": {name: entry(shape) for name, shape in MODEL.all_named().items()},
    }


def _placement(shape: Shape) -> Json:
    properties = geometry.mass_properties(shape)
    inertia = properties.MatrixOfInertia()
    mass = properties.Mass() or 1.0
    spread = [
        inertia.Value(row, column) / mass for row in (1, 2, 3) for column in range(1, row + 1)
    ]
    balance = [*properties.CentreOfMass().Coord(), *spread, shape.area]
    return {
        "center": [geometry.rounded(value) for value in geometry.bounds(shape).center],
        "balance": [geometry.rounded(value, 5) for value in balance],
    }


def _pack(shape: Shape) -> Json:
    packed: Json = {"label": shape.label, "color": shape.color and tuple(shape.color)}
    if shape.children:
        packed["children"] = [_pack(child) for child in shape.children]
        packed["location"] = [tuple(part) for part in shape.location]
    else:
        packed["brep"] = base64.b64encode(serialize(shape)).decode()
    return packed


def _unpack(packed: Json) -> Shape:
    shape = Compound()
    if "children" in packed:
        shape.children = [_unpack(child) for child in packed["children"]]
        shape.locate(Location(*map(tuple, packed["location"])))
    elif packed["brep"]:
        raw = TopoDS_Shape()
        BinTools.Read_s(raw, io.BytesIO(base64.b64decode(packed["brep"])))
        shape = geometry.wrap(raw)
    shape.label = packed["label"]
    shape.color = packed["color"] and Color(*packed["color"])
    return shape
