"""Questions about a shape that also hold for empty shapes, nested assemblies and meshes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from build123d import Compound, Location, Shape
from OCP.Bnd import Bnd_Box
from OCP.BRep import BRep_Tool
from OCP.BRepBndLib import BRepBndLib
from OCP.BRepGProp import BRepGProp
from OCP.GProp import GProp_GProps
from OCP.TopAbs import TopAbs_FACE, TopAbs_SHELL, TopAbs_SOLID
from OCP.TopExp import TopExp_Explorer
from OCP.TopLoc import TopLoc_Location
from OCP.TopoDS import TopoDS

from . import CadError

Point = tuple[float, float, float]
Json = dict[str, Any]

# OCP 8 dropped the suffix that marks static methods.
as_face = getattr(TopoDS, "Face", None) or TopoDS.Face_s


class Bounds(NamedTuple):
    low: Point
    high: Point

    @property
    def size(self) -> list[float]:
        return [high - low for low, high in zip(self.low, self.high, strict=True)]

    @property
    def center(self) -> list[float]:
        return [(high + low) / 2 for low, high in zip(self.low, self.high, strict=True)]

    def limits(self) -> dict[str, float]:
        return {
            f"{axis}{end}": rounded(corner[index], 6)
            for index, axis in enumerate("xyz")
            for end, corner in (("min", self.low), ("max", self.high))
        }


class Leaf(NamedTuple):
    """A part of an assembly, where the assembly puts it."""

    label: str
    color: Any
    shape: Shape


def describe(shape: Shape) -> Json:
    size = [rounded(length) for length in bounds(shape).size]
    return {"volume": rounded(volume(shape)), **topology(shape), "bbox": size}


def headline(shape: Shape) -> str:
    return f"volume={volume(shape):.4g} mm³, faces={len(shape.faces())}"


def topology(shape: Shape) -> dict[str, int]:
    return {
        "faces": len(shape.faces()),
        "edges": len(shape.edges()),
        "vertices": len(shape.vertices()),
    }


def volume(shape: Shape) -> float:
    return float(mass_properties(shape).Mass())


def mass_properties(shape: Shape) -> GProp_GProps:
    total = GProp_GProps()
    shells = explore(shape, TopAbs_SHELL, outside=TopAbs_SOLID)
    for body in (*explore(shape, TopAbs_SOLID), *filter(BRep_Tool.IsClosed_s, shells)):
        properties = GProp_GProps()
        BRepGProp.VolumeProperties_s(body, properties)
        total.Add(properties)
    return total


def bounds(*shapes: Shape) -> Bounds:
    # Shape.bounding_box would throw away the meshes that the shape holds.
    box = Bnd_Box()
    for shape in filter(None, shapes):
        BRepBndLib.AddOptimal_s(shape.wrapped, box, False, False)
        for face in _mesh_faces(shape):
            BRepBndLib.Add_s(face, box, True)
    if box.IsVoid():
        return Bounds((0.0, 0.0, 0.0), (0.0, 0.0, 0.0))
    box.SetGap(0.0)
    return Bounds(box.CornerMin().Coord(), box.CornerMax().Coord())


def is_empty(shape: Shape | None) -> bool:
    return not shape or not (next(explore(shape, TopAbs_FACE), None) or shape.vertices())


def is_mesh(shape: Shape) -> bool:
    """Whether any face is bare triangles, with no surface for exact operations to work on."""
    return any(True for _ in _mesh_faces(shape))


def require_exact(shape: Shape, name: str, job: str) -> None:
    if is_mesh(shape):
        raise CadError(
            f"{title(name)} is a bare mesh, and {job} needs exact faces. "
            "Import the part as STEP, or as a mesh with fewer triangles."
        )


def require_solids(shape: Shape, name: str, job: str) -> list[Shape]:
    require_exact(shape, name, job)
    if solids := list(shape.solids()):
        return solids
    raise CadError(f"{title(name)} has no solid, which {job} needs. validate says why.")


def title(name: str) -> str:
    return f"Object '{name}'" if name else "The current shape"


def explore(shape: Shape, kind: Any, outside: Any = None) -> Iterator[Any]:
    """OCP's own shapes, which cost a tenth as much to list as build123d's."""
    if shape:
        explorer = TopExp_Explorer(shape.wrapped, kind, *([] if outside is None else [outside]))
        while explorer.More():
            yield explorer.Current()
            explorer.Next()


def wrap(raw: Any) -> Shape:
    return Compound.cast(raw)


def leaves(shape: Shape, above: Location | None = None) -> Iterator[Leaf]:
    above = above or Location()
    if shape and shape.children:
        for child in shape.children:
            yield from leaves(child, above * shape.location)
    elif shape:
        yield Leaf(shape.label, shape.color, wrap(shape.wrapped.Moved(above.wrapped)))


def rounded(value: float, places: int = 4) -> float:
    return round(value, places) + 0.0  # Adding zero turns -0.0 into 0.0.


def by_axis(values: list[float], suffix: str = "", places: int = 4) -> dict[str, float]:
    return {axis + suffix: rounded(v, places) for axis, v in zip("xyz", values, strict=True)}


def _mesh_faces(shape: Shape) -> Iterator[Any]:
    faces = map(as_face, explore(shape, TopAbs_FACE))
    return (face for face in faces if BRep_Tool.Surface_s(face, TopLoc_Location()) is None)
