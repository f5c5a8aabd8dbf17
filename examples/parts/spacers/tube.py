from build123d import Circle, Part, extrude

PART_INFO = {
    "description": "Round spacer or washer",
    "tags": ["standoff", "bush", "washer"],
    "parameters": {
        "outer": {"type": "float", "default": 10.0, "description": "Outside diameter, mm"},
        "inner": {"type": "float", "default": 5.3, "description": "Diameter of the bore, mm"},
        "length": {"type": "float", "default": 8.0, "description": "Length, mm"},
    },
}


def make(outer: float, inner: float, length: float) -> Part:
    assert 0 < inner < outer, "the bore must be narrower than the outside"
    return extrude(Circle(outer / 2) - Circle(inner / 2), length)
