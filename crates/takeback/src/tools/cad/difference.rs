//! Words how the geometry of two states differs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Geometry {
    current_shape: Option<Facts>,
    objects: BTreeMap<String, Facts>,
}

#[derive(PartialEq, Deserialize, Serialize)]
struct Facts {
    volume: f64,
    faces: u64,
    edges: u64,
    vertices: u64,
    bbox: [f64; 3],
    #[serde(default, skip_serializing)]
    center: [f64; 3],
    /// Center of mass, inertia and area, which show a part that was turned or a hole that moved.
    #[serde(default, skip_serializing)]
    balance: Vec<f64>,
}

/// A line for the current shape, if either state has one, then a line for each object.
pub(super) fn lines(old: &Geometry, new: &Geometry) -> Vec<String> {
    let mut lines = Vec::new();
    if old.current_shape.is_some() || new.current_shape.is_some() {
        lines.push(line("current_shape", old.current_shape.as_ref(), new.current_shape.as_ref()));
    }
    let names: BTreeSet<&String> = old.objects.keys().chain(new.objects.keys()).collect();
    if !names.is_empty() {
        lines.push("objects:".to_owned());
    }
    lines.extend(
        names
            .into_iter()
            .map(|name| format!("  {}", line(name, old.objects.get(name), new.objects.get(name)))),
    );
    lines
}

fn line(name: &str, old: Option<&Facts>, new: Option<&Facts>) -> String {
    match (old, new) {
        (None, Some(new)) => {
            format!("+ {name} (added): volume={:?} mm³, {}f", new.volume, new.faces)
        }
        (Some(old), None) => format!("- {name} (removed): was volume={:?} mm³", old.volume),
        (Some(old), Some(new)) if old != new => {
            format!("~ {name}: {}", changes(old, new).join(", "))
        }
        (old, _) => {
            format!("= {name}: unchanged (volume={:?} mm³)", old.map_or(0.0, |old| old.volume))
        }
    }
}

fn changes(old: &Facts, new: &Facts) -> Vec<String> {
    let mut changes = Vec::new();
    if (old.volume, old.faces) != (new.volume, new.faces) {
        let (before, after) = (old.volume, new.volume);
        changes.push(format!("volume {before:?} → {after:?} mm³  (Δ {:+.4})", after - before));
        changes.push(format!("faces {} → {}", old.faces, new.faces));
    }
    if old.bbox != new.bbox {
        let [before, after] = [old.bbox, new.bbox].map(|[x, y, z]| format!("{x}×{y}×{z}"));
        changes.push(format!("bbox {before} → {after} mm"));
    } else if old.center != new.center {
        let [x, y, z] =
            [0, 1, 2].map(|axis| ((new.center[axis] - old.center[axis]) * 1e4).round() / 1e4 + 0.0);
        changes.push(format!("moved by ({x}, {y}, {z}) mm"));
    }
    if changes.is_empty() {
        changes.push("turned or reshaped within the same bounds".to_owned());
    }
    changes
}
