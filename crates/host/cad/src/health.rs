//! Tries drawing and exporting on a sample part.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use takeback_render::View;

use crate::model::{COPY, Model};
use crate::render::Format;

impl Model {
    /// How each trial went, and under `ok` whether all did.
    pub async fn check_health(&self) -> Map<String, Value> {
        let trials = [
            ("render_png", self.try_render(&[Format::Png]).await),
            ("render_svg", self.try_render(&[Format::Svg]).await),
            ("export_step", self.try_export("step").await),
            ("export_stl", self.try_export("stl").await),
        ];
        let ok = trials.iter().all(|(_, result)| result.is_ok());
        let entries = trials.into_iter().map(|(name, result)| match result {
            Ok(bytes) => (name.to_owned(), json!({"ok": true, "bytes": bytes})),
            Err(error) => (name.to_owned(), json!({"ok": false, "error": format!("{error:#}")})),
        });
        entries.chain([("ok".to_owned(), ok.into())]).collect()
    }

    async fn try_render(&self, format: &'static [Format; 1]) -> anyhow::Result<usize> {
        let meshed = Arc::new(self.mesh("scene.sample", json!({})).await?);
        let pictures = self.draw(meshed, View::default(), Vec::new(), format).await?;
        Ok(pictures.iter().map(Vec::len).sum())
    }

    async fn try_export(&self, format: &str) -> anyhow::Result<usize> {
        Ok(self.ask(COPY, "export.sample_size", json!({"format": format})).await?.value)
    }
}
