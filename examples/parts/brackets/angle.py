from build123d import Align, Axis, Box, Cylinder, Part, Pos, Rot, fillet

PART_INFO = {
    "description": "Angle bracket with a rounded inside corner and a bolt hole in each leg",
    "tags": ["bracket", "corner", "L"],
    "parameters": {
        "leg": {"type": "float", "default": 40.0, "description": "Length of each leg, mm"},
        "width": {"type": "float", "default": 20.0, "description": "Width, mm"},
        "thickness": {"type": "float", "default": 4.0, "description": "Thickness of each leg, mm"},
        "hole": {"type": "float", "default": 5.5, "description": "Diameter of the holes, mm"},
    },
}


def make(leg: float, width: float, thickness: float, hole: float) -> Part:
    assert hole < min(width, leg - 2 * thickness), "the hole does not fit on a leg"
    align = (Align.MIN, Align.CENTER, Align.MIN)
    body = Box(leg, width, thickness, align=align) + Box(thickness, width, leg, align=align)
    inside = body.edges().filter_by(Axis.Y).group_by(Axis.Z)[1].sort_by(Axis.X)[0]
    drill = Cylinder(hole / 2, 4 * thickness)
    middle = leg / 2 + thickness
    return fillet(inside, thickness) - Pos(X=middle) * drill - Pos(Z=middle) * Rot(Y=90) * drill
