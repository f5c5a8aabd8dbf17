//! `search_library` and `load_part`. Parts are read here as text, and parsed and run in the sandbox.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use takeback_wire::size;
use tokio::task::spawn_blocking;

use super::job::{Job, LOOK, STEP, value_of};
use super::source;
use crate::host_files::HostFiles;
use crate::tools::Reply;

const NO_LIBRARY: &str =
    "No part library configured. Start takeback with --library DIR, or set BUILD123D_PART_LIBRARY.";
const MAX_PARTS: usize = 5000;
const MAX_LIBRARY_BYTES: usize = 16 << 20;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Search {
    /// Words that must all occur. Empty: every part.
    #[serde(default)]
    query: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Load {
    name: String,
    /// A JSON object of the parameters to change.
    #[serde(default = "no_parameters")]
    #[schemars(extend("type" = ["object", "string"]))]
    params: Value,
}

pub(super) async fn search_library(job: Job, Search { query }: Search) -> anyhow::Result<Reply> {
    let Some(library) = Library::of(&job) else { return Ok(Reply::text(NO_LIBRARY)) };
    let (sources, unreadable) = spawn_blocking(move || library.read_all()).await??;
    let mut parts: Vec<Part> =
        job.ask(LOOK, "library.describe", json!({"sources": sources})).await?;
    parts.extend(unreadable);
    parts.sort_by(|first, second| first.name.cmp(&second.name));
    parts.retain(|part| part.matches(&query));
    if parts.is_empty() {
        return Ok(Reply::text(format!("No parts found matching '{query}'.")));
    }
    Ok(Reply::json(&parts))
}

pub(super) async fn load_part(job: Job, Load { name, params }: Load) -> anyhow::Result<Reply> {
    let Some(library) = Library::of(&job) else { return Ok(Reply::text(NO_LIBRARY)) };
    let values = parameters(params)?;
    let wanted = name.clone();
    let source = spawn_blocking(move || library.read_one(&wanted)).await??;
    let arguments = json!({"name": name, "source": source, "values": values, "allow_all": job.cad.allow_all_imports});
    let (mut outcome, _) = job.run(STEP, "library.load", arguments).await?;
    let (notes, printed) = (std::mem::take(&mut outcome.notes), std::mem::take(&mut outcome.text));
    let loaded: String = value_of(outcome)?;
    Ok(Reply::text(format!("{loaded}\n{printed}").trim_end()).with_notes(&notes))
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Part {
    name: String,
    category: String,
    description: String,
    tags: Vec<String>,
    parameters: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

struct Library {
    folder: PathBuf,
    /// The library may lie in the workspace, where a cell could plant a link to any host file.
    files: HostFiles,
}

impl Part {
    fn matches(&self, query: &str) -> bool {
        let text =
            format!("{} {} {}", self.name, self.description, self.tags.join(" ")).to_lowercase();
        query.to_lowercase().split_whitespace().all(|word| text.contains(word))
    }
}

impl Library {
    fn of(job: &Job) -> Option<Self> {
        let folder = job.cad.library.clone()?;
        Some(Self { files: job.call.host.files.only_within(&folder), folder })
    }

    /// The source of each part by its name, and the parts that have none to give.
    fn read_all(&self) -> anyhow::Result<(BTreeMap<String, String>, Vec<Part>)> {
        let (mut sources, mut unreadable, mut total) = (BTreeMap::new(), Vec::new(), 0);
        for (name, path) in self.list()? {
            match self.read(&name, &path) {
                Ok(source) => {
                    total += source.len();
                    ensure!(
                        total <= MAX_LIBRARY_BYTES,
                        "The library is over the limit of {}.",
                        size(MAX_LIBRARY_BYTES as u64)
                    );
                    sources.insert(name, source);
                }
                Err(error) => {
                    let category = name.rsplit_once('/').unwrap_or_default().0.to_owned();
                    unreadable.push(Part {
                        name,
                        category,
                        error: Some(format!("{error:#}")),
                        ..Part::default()
                    });
                }
            }
        }
        Ok((sources, unreadable))
    }

    fn read_one(&self, name: &str) -> anyhow::Result<String> {
        let parts = self.list()?;
        let Some(path) = parts.get(name) else {
            let known: Vec<String> =
                parts.keys().take(100).map(|name| format!("'{name}'")).collect();
            let more = if parts.len() > known.len() { " and more: use search_library" } else { "" };
            bail!("Unknown part '{name:.200}'. Available: [{}]{more}", known.join(", "));
        };
        self.read(name, path)
    }

    /// Hidden folders, such as `.git` and `.venv`, hold no parts.
    fn list(&self) -> anyhow::Result<BTreeMap<String, PathBuf>> {
        let cannot = || format!("Cannot read the part library at {}", self.folder.display());
        let mut pending = vec![(
            String::new(),
            self.folder.read_dir().with_context(cannot)?.flatten().collect::<Vec<_>>(),
        )];
        let mut parts = BTreeMap::new();
        while let Some((prefix, entries)) = pending.pop() {
            for entry in entries {
                let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
                if name.starts_with('.') {
                    continue;
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push((
                        format!("{prefix}{name}/"),
                        path.read_dir().into_iter().flatten().flatten().collect(),
                    ));
                } else if let Some((stem, "py" | "PY" | "Py")) = name.rsplit_once('.') {
                    parts.insert(format!("{prefix}{stem}"), path);
                    ensure!(parts.len() <= MAX_PARTS, "The library has over {MAX_PARTS} parts.");
                }
            }
        }
        Ok(parts)
    }

    fn read(&self, name: &str, path: &Path) -> anyhow::Result<String> {
        let unreadable = || anyhow!("Part '{name}' is not a readable file inside the library.");
        let file = self.files.open(&path.to_string_lossy()).map_err(|_| unreadable())?;
        let mut bytes = Vec::new();
        file.take(source::MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|_| unreadable())?;
        ensure!(
            bytes.len() as u64 <= source::MAX_BYTES,
            "Part '{name}' is over the limit of {}.",
            size(source::MAX_BYTES)
        );
        Ok(source::decode(&bytes))
    }
}

fn parameters(params: Value) -> anyhow::Result<Map<String, Value>> {
    let params = match params {
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(&text).context("Invalid params JSON")?,
        other => other,
    };
    match params {
        Value::Object(values) => Ok(values),
        other => bail!(
            "`params` must be a JSON object, such as {{\"width\": 20}}, not {:.200}.",
            other.to_string()
        ),
    }
}

fn no_parameters() -> Value {
    json!("")
}
