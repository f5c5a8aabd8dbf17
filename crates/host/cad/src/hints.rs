//! Advice for the mistakes that agents make most with build123d.

pub const WORKFLOW: &str = include_str!("workflow.md");
pub const QUICK_REFERENCE: &str = include_str!("quick_reference.md");

pub const NO_MATCH: &str = "No known mistake matches. last_error shows the failing line and \
    its variables, and the resource build123d://quickref has working examples.";

/// The advice that fits an error's text, the most specific first.
pub fn matching(error_text: &str) -> Vec<&'static str> {
    let text = error_text.to_lowercase();
    let found = |sign: &&str| sign.split('+').all(|words| text.contains(words));
    HINTS.iter().filter(|(signs, _)| signs.iter().any(found)).map(|&(_, hint)| hint).collect()
}

/// Signs of a mistake, and its cure. Any one sign will do; `+` joins words that must all occur.
const HINTS: &[(&[&str], &str)] = &[
    (
        &["'buildpart'", "'buildsketch'", "'buildline'", "is a builder"],
        "A builder is not a shape. Take the shape from it: `builder.part`, `.sketch` or `.line`.",
    ),
    (
        &["cadquery", "'cq'", "cq.", "workplane'", "workplane(", "attribute 'union'"],
        "That is CadQuery's way. In build123d, write `Box(10, 20, 5)`, move with \
         `Pos(x, y, z) * shape`, and combine with `+`, `-` and `&`.",
    ),
    (
        &["fillet+radius", "fillet+fail", "fillet+edge", "chamfer+fail", "chamfer+length"],
        "A fillet or chamfer must be smaller than the faces beside it. Use a smaller size or fewer \
         edges; `shape.max_fillet(edges)` finds the largest radius that works.",
    ),
    (
        &["nameerror"],
        "Names from build123d need `from build123d import *`. A failed cell is taken back whole, \
         imports included, so send those again.",
    ),
    (
        &["nonetype"],
        "Something is None: a builder with nothing in it yet, a function with no `return`, or an \
         intersection of shapes that do not meet.",
    ),
    (
        &["empty compound", "empty shape", "nothing to subtract", "null topods_shape"],
        "A shape is empty. An earlier cut may have removed everything; check its volume, or undo.",
    ),
    (
        &["context+requested", "doesn't have a+object or operation", "applies to"],
        "This call is in the wrong builder, or in none. 2D objects go in `BuildSketch` and solids \
         in `BuildPart`; outside a builder, pass the shapes as arguments.",
    ),
    (
        &["typeerror+location", "valueerror+location"],
        "`Location` takes tuples: `Location((x, y, z), (rx, ry, rz))`. `Pos(x, y, z)` and \
         `Rot(rx, ry, rz)` take plain numbers.",
    ),
    (
        &["indexerror"],
        "A selection may have matched less than expected. Print its `len()` before indexing it.",
    ),
    (
        &["same dimension", "greater dimension"],
        "A sketch and a solid cannot be combined. Extrude the sketch first.",
    ),
    (
        &["wire+closed", "wires+planar", "disconnected"],
        "A face needs one closed, flat outline. Make the ends meet, or use \
         `Polyline(..., close=True)`.",
    ),
    (
        &["standard_domainerror", "standard_constructionerror", "stdfail_notdone", "brep_api"],
        "The geometry kernel could not build this. Look for a size of zero or less, a direction \
         of no length, or an outline that crosses itself.",
    ),
    (
        &["securityerror", "is not allowed"],
        "execute keeps to modeling. For anything else use execute_ipython_cell, which shares its \
         variables, or start takeback with --allow-all-imports.",
    ),
    (
        &["executiontimeout", "time limit"],
        "Cut with a list in one boolean, `part - [a, b, c]`, instead of in a loop; fillet last; \
         or pass a larger `timeout`.",
    ),
    (
        &["sigsegv", "sigabrt"],
        "The geometry kernel crashed, as it can where faces barely touch. Let the shapes overlap \
         by a little, and validate them first.",
    ),
    (
        &["constraint failed", "assertionerror"],
        "A condition that the code asserts does not hold. last_error shows the values involved.",
    ),
    (&["syntaxerror", "indentationerror"], "execute takes plain Python, with no magics or `!`."),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sign_needs_all_of_its_words_in_any_case() {
        assert!(matching("ValueError: Failed creating a FILLET")[0].contains("max_fillet"));
        assert_eq!(matching("a fillet"), [] as [&str; 0]);
    }

    #[test]
    fn the_most_specific_advice_comes_first() {
        let hints = matching("NameError: name 'cq' is not defined");
        assert!(hints[0].contains("CadQuery") && hints[1].contains("import *"));
    }
}
