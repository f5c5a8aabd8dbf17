//! `render_view`.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_render::{Axis, Clip, Color, Direction, RenderError, Scene, Style, View};
use takeback_wire::{Image, Place};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::choice::{choose, choose_word};
use super::job::{COPY, Job};
use super::location::{Location, with_extension};
use super::scene_cache::{Key, Meshed};
use crate::tools::Reply;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Arguments {
    /// iso, top, front, side, bottom, rear, left or right.
    direction: String,
    /// A comma list of name or name:color. Empty: all.
    objects: String,
    /// standard or high.
    quality: String,
    /// x, y or z.
    clip_plane: String,
    /// The cut's coordinate. Default: the middle.
    clip_at: Option<f64>,
    /// The side that is kept: positive, or negative to see the cut from iso, side, rear or top.
    clip_keep: String,
    /// Degrees.
    azimuth: f64,
    /// Degrees.
    elevation: f64,
    /// A file to write too: in the workspace if relative, else on the host.
    save_to: String,
    /// png, svg (a hidden-line drawing) or both.
    format: String,
}

#[derive(Clone, Copy)]
pub(super) enum Format {
    Png,
    Svg,
}

pub(super) async fn render_view(job: Job, arguments: Arguments) -> anyhow::Result<Reply> {
    let view = arguments.view()?;
    let quality = choose_word("quality", &arguments.quality, ["standard", "high"])?;
    let choices: [(_, &[_]); 3] =
        [("png", &[Format::Png]), ("svg", &[Format::Svg]), ("both", &[Format::Png, Format::Svg])];
    let formats = choose("format", &arguments.format, &choices)?;
    let targets = arguments.targets(&job, formats).await?;

    let request = json!({"objects": arguments.objects, "quality": quality});
    let Outline { digest, parts, mut notes } =
        job.ask(Place::Live, "scene.outline", request.clone()).await?;
    let deadline = Instant::now() + job.timeout.0;
    let styles = parts.into_iter().enumerate().map(|(index, part)| part.style(index));
    let styles = styles.collect::<anyhow::Result<Vec<_>>>()?;
    let meshed = mesh(&job, digest, request).await?;
    let [x, y, z] = meshed.scene.size().map(|length| (length * 1e4).round() / 1e4);
    let mut lines =
        vec![format!("Seen from {}. Overall size: {x} × {y} × {z} mm.", view.direction)];
    notes.extend(meshed.faults.iter().cloned());
    if view.clip.is_some() && !view.faces_cut() {
        notes.push(
            "The cut does not face this view. To see it, change `clip_keep` or `direction`."
                .to_owned(),
        );
    }

    let pictures = draw(meshed, view, styles, formats, deadline).await?;
    for (target, picture) in targets.iter().zip(&pictures) {
        lines.push(format!("Saved to {}", target.write(&job.call, picture).await?));
    }
    let images = formats.iter().zip(pictures).map(|(format, picture)| Image {
        mime_type: format.mime_type().to_owned(),
        base64: BASE64_STANDARD.encode(picture),
    });
    let mut reply = Reply::images(images);
    reply.0.content.append(&mut Reply::text(lines.join("\n")).0.content);
    Ok(reply.with_notes(&notes))
}

/// Stops at the deadline, or when this future is dropped.
pub(super) async fn draw(
    meshed: Arc<Meshed>,
    view: View,
    styles: Vec<Style>,
    formats: &'static [Format],
    deadline: Instant,
) -> anyhow::Result<Vec<Vec<u8>>> {
    let abandoned = CancellationToken::new();
    let _guard = abandoned.clone().drop_guard();
    let pictures = spawn_blocking(move || {
        let (scene, stop) =
            (&meshed.scene, || abandoned.is_cancelled() || Instant::now() > deadline);
        let pictures = formats.iter().map(|format| match format {
            Format::Png => takeback_render::render_png(scene, &view, &styles, &stop),
            Format::Svg => {
                takeback_render::render_svg(scene, &view, &styles, &stop).map(String::into_bytes)
            }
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

/// What is to be drawn, without its geometry.
#[derive(Deserialize)]
struct Outline {
    digest: String,
    parts: Vec<Part>,
    notes: Vec<String>,
}

#[derive(Deserialize)]
struct Part {
    name: String,
    color: Option<String>,
}

async fn mesh(
    job: &Job,
    digest: String,
    request: serde_json::Value,
) -> anyhow::Result<Arc<Meshed>> {
    ensure!(digest.len() <= 64, "The sandbox's answer makes no sense.");
    let key = Key { sandbox: job.call.session.sandbox_id().await?, digest };
    if let Some(meshed) = job.cad.scenes.get(&key) {
        return Ok(meshed);
    }
    let (faults, bytes): (Vec<String>, _) = job.fetch(COPY, "scene.mesh", request).await?;
    let faults = faults.iter().take(10).map(|fault| format!("{fault:.300}")).collect();
    let meshed =
        Arc::new(Meshed { scene: spawn_blocking(move || Scene::read(&bytes)).await??, faults });
    job.cad.scenes.insert(key, meshed.clone());
    Ok(meshed)
}

impl Arguments {
    fn view(&self) -> anyhow::Result<View> {
        let directions = [
            ("top", Direction::Top),
            ("front", Direction::Front),
            ("side", Direction::Right),
            ("iso", Direction::Iso),
            ("bottom", Direction::Bottom),
            ("rear", Direction::Rear),
            ("left", Direction::Left),
            ("right", Direction::Right),
        ];
        let keep_positive =
            choose("clip_keep", &self.clip_keep, &[("positive", true), ("negative", false)])?;
        let axis = (!self.clip_plane.is_empty()).then(|| {
            choose(
                "clip_plane",
                &self.clip_plane,
                &[("x", Axis::X), ("y", Axis::Y), ("z", Axis::Z)],
            )
        });
        Ok(View {
            direction: choose("direction", &self.direction, &directions)?,
            azimuth: (self.azimuth % 360.0) as f32,
            elevation: (self.elevation % 360.0) as f32,
            clip: axis.transpose()?.map(|axis| Clip { axis, at: self.clip_at, keep_positive }),
        })
    }

    async fn targets(&self, job: &Job, formats: &[Format]) -> anyhow::Result<Vec<Location>> {
        let is_ours = |extension: &str| {
            ["png", "svg"].iter().any(|ours| ours.eq_ignore_ascii_case(extension))
        };
        let mut targets = Vec::new();
        for format in formats.iter().filter(|_| !self.save_to.is_empty()) {
            let base = match self.save_to.rsplit_once('.') {
                Some((base, old))
                    if is_ours(old) && !old.eq_ignore_ascii_case(format.extension()) =>
                {
                    base
                }
                _ => &self.save_to,
            };
            let target =
                Location::of(&job.call, &with_extension(base, &[format.extension()])?).await?;
            target.check_target(&job.call)?;
            targets.push(target);
        }
        Ok(targets)
    }
}

impl Default for Arguments {
    fn default() -> Self {
        Self {
            direction: "iso".to_owned(),
            objects: String::new(),
            quality: "standard".to_owned(),
            clip_plane: String::new(),
            clip_at: None,
            clip_keep: "positive".to_owned(),
            azimuth: 0.0,
            elevation: 0.0,
            save_to: String::new(),
            format: "png".to_owned(),
        }
    }
}

impl Format {
    fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Svg => "svg",
        }
    }

    fn mime_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Svg => "image/svg+xml",
        }
    }
}

impl Part {
    fn style(self, index: usize) -> anyhow::Result<Style> {
        let parse = |text: &str| {
            Color::parse(text).with_context(|| {
                format!(
                    "Unknown color '{text:.200}'. Use a CSS name such as steelblue, or #rrggbb."
                )
            })
        };
        let color = self.color.as_deref().map(parse).transpose()?.unwrap_or(Color::nth(index));
        Ok(Style { name: self.name, color })
    }
}
