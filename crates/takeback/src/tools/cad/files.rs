//! `export`, `import_cad_file` and `script`.

use std::path::Path;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_cad::Answer;

use super::call::{CadCall, json_reply};
use super::choice::{choose, choose_word};
use super::location::Location;
use crate::tools::Reply;

const MAX_IMPORT_BYTES: u64 = 200 << 20;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Export {
    /// In the workspace if relative, else on the host. A missing extension is added.
    filename: String,
    /// A comma list of step, stl, 3mf. `step` alone gives way to a filename in .stl or .3mf.
    #[serde(default = "step")]
    format: String,
    /// Empty: the current shape. `*`: all objects.
    #[serde(default)]
    object_name: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Import {
    /// In the workspace if relative, else on the host.
    path: String,
    /// Empty: the file's name.
    #[serde(default)]
    name: String,
    /// Of the names in a STEP file, if not UTF-8.
    #[serde(default)]
    encoding: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Script {
    /// A file to write it to, instead of returning it.
    #[serde(default)]
    save_to: String,
}

pub(super) async fn export(
    cad: CadCall,
    Export { filename, format, object_name }: Export,
) -> anyhow::Result<Reply> {
    // Whoever names `part.stl` and leaves the format alone does not want `part.stl.step`.
    let extension = Path::new(&filename).extension().unwrap_or_default().to_ascii_lowercase();
    let named =
        extension.to_str().filter(|named| format == step() && ["stl", "3mf"].contains(named));
    let format = named.unwrap_or(&format);
    let (mut formats, mut targets) = (Vec::new(), Vec::new());
    for format in format.split(',').map(str::trim).filter(|format| !format.is_empty()) {
        let format = choose_word("format", format, ["step", "stl", "3mf"])?;
        if !formats.contains(&format) {
            let extensions: &[&str] = if format == "step" { &["step", "stp"] } else { &[format] };
            targets.push(Location::target(&cad.call, &filename, extensions).await?);
            formats.push(format);
        }
    }
    ensure!(!formats.is_empty(), "No format specified. Use: step, stl, 3mf");

    let Answer { value: files, mut notes } = cad.model.export(&object_name, &formats).await?;
    let mut written = Vec::new();
    for (target, file) in targets.iter().zip(&files) {
        match target.write(&cad.call, file, &mut notes).await {
            Ok(path) => written.push(path),
            Err(error) if written.is_empty() => return Err(error),
            Err(error) => {
                let text = format!("{error:#}\nAlready exported: {}", written.join(", "));
                return Ok(Reply::error(text).with_notes(&notes));
            }
        }
    }
    Ok(Reply::text(match written.as_slice() {
        [path] => format!("Exported to {path}"),
        paths => format!("Exported to:\n{}", paths.join("\n")),
    })
    .with_notes(&notes))
}

pub(super) async fn import_cad_file(
    cad: CadCall,
    Import { path, name, encoding }: Import,
) -> anyhow::Result<Reply> {
    let location = Location::of(&cad.call, &path).await?;
    let [stem, extension] = [Path::file_stem, Path::extension]
        .map(|part| part(Path::new(&path)).unwrap_or_default().to_string_lossy());
    let formats = [("step", "step"), ("stp", "step"), ("stl", "stl"), ("3mf", "3mf")];
    let format = choose("file extension", &extension, &formats)?;
    let inside = location.bring_in(&cad.call, MAX_IMPORT_BYTES).await?;
    let name = if name.trim().is_empty() { &*stem } else { &name };
    cad.model.import(&inside, format, &encoding, name, &path).await.map(json_reply)
}

pub(super) async fn script(cad: CadCall, Script { save_to }: Script) -> anyhow::Result<Reply> {
    let program = cad.model.program().await?;
    if save_to.is_empty() {
        let limit = cad.call.host.max_output;
        ensure!(
            program.script.chars().count() <= limit,
            "The script is over {limit} characters. Give `save_to` to write it to a file."
        );
        return Ok(Reply::json(&program));
    }
    let mut notes = Vec::new();
    let target = Location::of(&cad.call, &save_to).await?;
    let path = target.write(&cad.call, program.script.as_bytes(), &mut notes).await?;
    Ok(Reply::json(&json!({"script_path": path, "blocks": program.blocks})).with_notes(&notes))
}

fn step() -> String {
    "step".to_owned()
}
