//! `render_view`.

use anyhow::bail;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::Deserialize;
use takeback_cad::{Answer, Axis, Clip, Direction, Drawing, Format, View};
use takeback_wire::{Image, Omitted, OutputPath};

use super::call::CadCall;
use super::choice::{choose, choose_word};
use super::location::Location;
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
    /// png, svg (a hidden-line drawing, saved as a file) or both.
    format: String,
}

pub(super) async fn render_view(cad: CadCall, arguments: Arguments) -> anyhow::Result<Reply> {
    let view = arguments.view()?;
    let quality = choose_word("quality", &arguments.quality, ["standard", "high"])?;
    let choices: [(_, &[_]); 3] =
        [("png", &[Format::Png]), ("svg", &[Format::Svg]), ("both", &[Format::Png, Format::Svg])];
    let formats = choose("format", &arguments.format, &choices)?;
    let targets = arguments.targets(&cad, formats).await?;

    // No model can look at an SVG, so the reply's picture is always a PNG.
    let has_svg = formats.iter().any(|format| matches!(format, Format::Svg));
    let drawn: &[_] = if has_svg { &[Format::Png, Format::Svg] } else { &[Format::Png] };
    let Answer { value: Drawing { pictures, caption }, mut notes } =
        cad.model.render(&cad.scenes, &arguments.objects, quality, view, drawn).await?;
    let mut lines = vec![caption];
    for (target, picture) in targets.iter().zip(&pictures[drawn.len() - formats.len()..]) {
        lines.push(format!("Saved to {}", target.write(&cad.call, picture, &mut notes).await?));
    }
    if let Some(svg) = pictures.get(1).filter(|_| targets.is_empty()) {
        lines.push(match cad.call.session.save_output(Omitted::Image, svg).await? {
            OutputPath::All { path } | OutputPath::Start { path, .. } => format!("Saved to {path}"),
            OutputPath::NotSaved { error } => bail!("The SVG could not be saved: {error}."),
        });
    }
    let (mime_type, base64) =
        (Format::Png.mime_type().into(), BASE64_STANDARD.encode(&pictures[0]));
    let mut reply = Reply::images([Image { mime_type, base64, path: None }]);
    reply.0.content.append(&mut Reply::text(lines.join("\n")).0.content);
    Ok(reply.with_notes(&notes))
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
        let axes = [("x", Axis::X), ("y", Axis::Y), ("z", Axis::Z)];
        let axis =
            (!self.clip_plane.is_empty()).then(|| choose("clip_plane", &self.clip_plane, &axes));
        Ok(View {
            direction: choose("direction", &self.direction, &directions)?,
            azimuth: (self.azimuth % 360.0) as f32,
            elevation: (self.elevation % 360.0) as f32,
            clip: axis.transpose()?.map(|axis| Clip { axis, at: self.clip_at, keep_positive }),
        })
    }

    async fn targets(&self, cad: &CadCall, formats: &[Format]) -> anyhow::Result<Vec<Location>> {
        let mut targets = Vec::new();
        for format in formats.iter().filter(|_| !self.save_to.is_empty()) {
            let other = match format {
                Format::Png => Format::Svg,
                Format::Svg => Format::Png,
            };
            let base = match self.save_to.rsplit_once('.') {
                Some((base, old)) if old.eq_ignore_ascii_case(other.extension()) => base,
                _ => &self.save_to,
            };
            targets.push(Location::target(&cad.call, base, &[format.extension()]).await?);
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
