//! The geometry of the present state and of snapshots, and how two of them differ.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use takeback_wire::{Place, Point};

use crate::model::{Answer, LOOK, Model, STEP};

#[derive(Default, Deserialize, Serialize)]
pub struct Geometry {
    current_shape: Option<Facts>,
    objects: BTreeMap<String, Facts>,
}

impl Model {
    /// A session without build123d has none.
    pub async fn geometry(&self, point: Point) -> anyhow::Result<Geometry> {
        if self.import_error().await?.is_some() {
            return Ok(Geometry::default());
        }
        Ok(self.ask(Place::Look(point), "model.describe", json!({})).await?.value)
    }

    /// The names of the objects, after `current_shape` if there is one.
    pub async fn names(&self) -> anyhow::Result<Vec<String>> {
        if self.import_error().await?.is_some() {
            return Ok(Vec::new());
        }
        // This reads only our own table, so it can spare `save_snapshot` the time of a copy.
        Ok(self.ask(Place::Live, "model.names", json!({})).await?.value)
    }

    /// Brings back a snapshot's objects, and leaves the variables as they are.
    pub async fn restore_geometry(&self, snapshot: &str) -> anyhow::Result<()> {
        let place = Place::Look(Point::Named(snapshot.to_owned()));
        let packed: String = self.ask(place, "model.pack", json!({})).await?.value;
        let arguments = json!({"snapshot": snapshot, "packed": packed});
        self.ask::<()>(STEP, "script.restore_geometry", arguments).await.map(drop)
    }

    /// Adds the shapes to a description of the session, and returns the notes on them.
    pub async fn add_overview(&self, state: &mut Value) -> anyhow::Result<Vec<String>> {
        let Answer { value: Overview { current_shape, objects, variables }, notes } =
            self.ask(LOOK, "model.overview", json!({})).await?;
        (state["current_shape"], state["objects"]) = (current_shape, objects);
        let listed = state["variables"].as_object_mut().into_iter().flatten();
        listed.for_each(|(name, facts)| *facts = variables.get(name).unwrap_or(facts).clone());
        Ok(notes)
    }
}

impl Geometry {
    /// A line for the current shape, if either state has one, then a line for each object.
    pub fn changes_to(&self, new: &Self) -> Vec<String> {
        let mut lines = Vec::new();
        let (before, after) = (self.current_shape.as_ref(), new.current_shape.as_ref());
        if before.is_some() || after.is_some() {
            lines.push(line("current_shape", before, after));
        }
        let names: BTreeSet<&String> = self.objects.keys().chain(new.objects.keys()).collect();
        if !names.is_empty() {
            lines.push("objects:".to_owned());
        }
        lines.extend(names.into_iter().map(|name| {
            format!("  {}", line(name, self.objects.get(name), new.objects.get(name)))
        }));
        lines
    }
}

#[derive(Deserialize)]
struct Overview {
    current_shape: Value,
    objects: Value,
    /// Those that hold shapes.
    variables: Map<String, Value>,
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
