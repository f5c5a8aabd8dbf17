//! Measures and compares shapes. An empty name means the current shape.

use serde_json::{Value, json};

use crate::model::{Answer, COPY, LOOK, Model};

#[derive(Clone, Copy)]
pub enum Comparison {
    /// Volume, topology, size and position.
    Shape,
    /// Clearance, overlap and containment.
    Fit,
    /// The shared volume, and where it is.
    Interference,
}

impl Model {
    pub async fn measure(&self, query: &str, name: &str, other: &str) -> anyhow::Result<Answer> {
        let arguments = json!({"query": query, "name": name, "other": other});
        self.ask(LOOK, "measure.measure", arguments).await
    }

    pub async fn list_objects(&self) -> anyhow::Result<Answer<Vec<Value>>> {
        self.ask(LOOK, "model.list_objects", json!({})).await
    }

    pub async fn validate(&self, name: &str) -> anyhow::Result<Answer> {
        self.ask(COPY, "features.validate", json!({"name": name})).await
    }

    pub async fn find_holes(&self, name: &str) -> anyhow::Result<Answer> {
        self.ask(LOOK, "holes.find_holes", json!({"name": name})).await
    }

    /// `axis` is 0 for X, 1 for Y and 2 for Z.
    pub async fn cross_sections(&self, name: &str, axis: u8, count: i64) -> anyhow::Result<Answer> {
        let arguments = json!({"name": name, "axis": axis, "count": count});
        self.ask(LOOK, "features.cross_sections", arguments).await
    }

    pub async fn compare(&self, kind: Comparison, a: &str, b: &str) -> anyhow::Result<Answer> {
        let function = match kind {
            Comparison::Shape => "measure.compare",
            Comparison::Fit => "measure.fit",
            Comparison::Interference => "measure.interference",
        };
        self.ask(LOOK, function, json!({"first": a, "second": b})).await
    }
}
