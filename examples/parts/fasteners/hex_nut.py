from build123d import Circle, Part, RegularPolygon, extrude

PART_INFO = {
    "description": "Metric hexagon nut, without its thread",
    "tags": ["nut", "metric", "hex", "M3", "M4", "M5", "M6", "M8"],
    "parameters": {
        "size": {"type": "str", "default": "M5", "description": "M3, M4, M5, M6 or M8"},
    },
}

# Width across the flats, and height.
SIZES = {"M3": (5.5, 2.4), "M4": (7, 3.2), "M5": (8, 4.7), "M6": (10, 5.2), "M8": (13, 6.8)}


def make(size: str) -> Part:
    assert size.upper() in SIZES, f"size must be one of {', '.join(SIZES)}"
    flats, height = SIZES[size.upper()]
    outline = RegularPolygon(flats / 2, 6, major_radius=False)
    return extrude(outline - Circle(float(size[1:]) / 2), height)
