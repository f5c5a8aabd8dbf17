//! Has the sandbox mesh the objects, and draws the meshes.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use takeback_render::{Color, RenderError, Scene, Style, View, render_png, render_svg};
use tokio::task::spawn_blocking;

use crate::model::{Answer, COPY, LOOK, Model, answer_of};
use crate::scene_cache::{Key, Meshed, SceneCache};

#[derive(Clone, Copy)]
pub enum Format {
    Png,
    Svg,
}

pub struct Drawing {
    /// One for each format that was asked for.
    pub pictures: Vec<Vec<u8>>,
    pub caption: String,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Svg => "svg",
        }
    }

    pub fn mime_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Svg => "image/svg+xml",
        }
    }
}

impl Model {
    /// `objects` is a comma list of `name` or `name:color`, and `quality` is `standard` or `high`.
    pub async fn render(
        &self,
        scenes: &SceneCache,
        objects: &str,
        quality: &str,
        view: View,
        formats: &'static [Format],
    ) -> anyhow::Result<Answer<Drawing>> {
        let request = json!({"objects": objects, "quality": quality});
        let Answer { value: Outline { digest, parts }, mut notes } =
            self.ask(LOOK, "scene.outline", request.clone()).await?;
        let styles = parts.into_iter().enumerate().map(|(index, part)| part.style(index));
        let styles = styles.collect::<anyhow::Result<Vec<_>>>()?;
        ensure!(digest.len() <= 64, "The sandbox's answer makes no sense.");
        let key = Key { sandbox: self.session.sandbox_id().await?, digest };
        let meshed = match scenes.get(&key) {
            Some(meshed) => meshed,
            None => scenes.insert(key, self.mesh("scene.mesh", request).await?),
        };
        notes.extend(meshed.faults.iter().cloned());
        if view.clip.is_some() && !view.faces_cut() {
            let advice = "To see it, change `clip_keep` or `direction`.";
            notes.push(format!("The cut does not face this view. {advice}"));
        }
        let [x, y, z] = meshed.scene.size().map(|length| (length * 1e4).round() / 1e4);
        let caption = format!("Seen from {}. Overall size: {x} × {y} × {z} mm.", view.direction);
        let pictures = self.draw(meshed, view, styles, formats).await?;
        Ok(Answer { value: Drawing { pictures, caption }, notes })
    }

    pub(crate) async fn mesh(&self, function: &str, request: Value) -> anyhow::Result<Meshed> {
        let (outcome, bytes) = self.run(COPY, function, request).await?;
        let faults = answer_of::<Vec<String>>(outcome)?.value;
        let faults = faults.iter().take(10).map(|fault| format!("{fault:.300}")).collect();
        Ok(Meshed { scene: spawn_blocking(move || Scene::read(&bytes)).await??, faults })
    }

    /// Stops at the timeout, or when this future is dropped.
    pub(crate) async fn draw(
        &self,
        meshed: Arc<Meshed>,
        view: View,
        styles: Vec<Style>,
        formats: &'static [Format],
    ) -> anyhow::Result<Vec<Vec<u8>>> {
        let (caller, deadline) = (Arc::new(()), Instant::now() + self.timeout);
        let waiting = Arc::downgrade(&caller);
        let pictures = spawn_blocking(move || {
            let stop = || waiting.strong_count() == 0 || Instant::now() > deadline;
            let pictures = formats.iter().map(|format| match format {
                Format::Png => render_png(&meshed.scene, &view, &styles, &stop),
                Format::Svg => render_svg(&meshed.scene, &view, &styles, &stop).map(Vec::from),
            });
            pictures.collect::<Result<_, _>>()
        });
        pictures.await?.map_err(|error| match error {
            RenderError::Stopped => anyhow!(
                "Timed out while drawing.\nOnly this call failed. A larger `timeout` may let it finish."
            ),
            other => anyhow!("{other}"),
        })
    }
}

/// What is to be drawn, without its geometry.
#[derive(Deserialize)]
struct Outline {
    digest: String,
    parts: Vec<Part>,
}

#[derive(Deserialize)]
struct Part {
    name: String,
    color: Option<String>,
}

impl Part {
    fn style(self, index: usize) -> anyhow::Result<Style> {
        let color = match &self.color {
            Some(text) => Color::parse(text).with_context(|| {
                format!(
                    "Unknown color '{text:.200}'. Use a CSS name such as steelblue, or #rrggbb."
                )
            })?,
            None => Color::nth(index),
        };
        Ok(Style { name: self.name, color })
    }
}
