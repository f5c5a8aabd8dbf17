//! The part library. Its files are found here, and read and run by Python in the sandbox.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use takeback_wire::size;
use tokio::task::spawn_blocking;

use crate::cells::MAX_SOURCE_BYTES;
use crate::model::{Answer, LOOK, Model, STEP, answer_of};

const MAX_PARTS: usize = 5000;
const MAX_LIBRARY_BYTES: usize = 16 << 20;

pub struct Library {
    pub folder: PathBuf,
    /// Must refuse what lies outside the folder. The library may be in the workspace, where a cell
    /// could plant a link to any host file.
    pub open: Box<Open>,
}

type Open = dyn Fn(&Path) -> Option<File> + Send;

impl Model {
    /// The parts in whose name, description or tags every word of `query` occurs.
    pub async fn search(&self, library: Library, query: &str) -> anyhow::Result<Vec<Value>> {
        let (sources, unreadable) = spawn_blocking(move || library.read_all()).await??;
        let mut parts: Vec<Part> =
            self.ask(LOOK, "library.describe", json!({"sources": sources})).await?.value;
        parts.extend(unreadable);
        parts.sort_by(|first, second| first.name.cmp(&second.name));
        Ok(parts.iter().filter(|part| part.matches(query)).map(|part| json!(part)).collect())
    }

    /// Builds a part and registers it. `params` is a JSON object, or the text of one.
    pub async fn load(
        &self,
        library: Library,
        name: &str,
        params: Value,
    ) -> anyhow::Result<Answer<String>> {
        let (values, wanted) = (parameters(params)?, name.to_owned());
        let source = spawn_blocking(move || library.read_one(&wanted)).await??;
        let arguments = json!({"name": name, "source": source, "values": values, "allow_all": self.allow_all_imports});
        let (mut outcome, _) = self.run(STEP, "library.load", arguments).await?;
        let printed = std::mem::take(&mut outcome.text);
        let Answer { value: loaded, notes } = answer_of::<String>(outcome)?;
        Ok(Answer { value: format!("{loaded}\n{printed}").trim_end().to_owned(), notes })
    }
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

impl Part {
    fn matches(&self, query: &str) -> bool {
        let text =
            format!("{} {} {}", self.name, self.description, self.tags.join(" ")).to_lowercase();
        query.to_lowercase().split_whitespace().all(|word| text.contains(word))
    }
}

impl Library {
    /// The file of each part by its name, in base64, and the parts that have none to give.
    fn read_all(&self) -> anyhow::Result<(BTreeMap<String, String>, Vec<Part>)> {
        let (mut sources, mut unreadable, mut total) = (BTreeMap::new(), Vec::new(), 0);
        for (name, path) in self.list()? {
            match self.read(&name, &path) {
                Ok(source) => {
                    total += source.len() / 4 * 3;
                    ensure!(
                        total <= MAX_LIBRARY_BYTES,
                        "The library is over the limit of {}.",
                        size(MAX_LIBRARY_BYTES as u64)
                    );
                    sources.insert(name, source);
                }
                Err(error) => {
                    let category = name.rsplit_once('/').unwrap_or_default().0.to_owned();
                    let error = Some(format!("{error:#}"));
                    unreadable.push(Part { name, category, error, ..Part::default() });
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
        self.folder.read_dir().with_context(cannot)?;
        let mut pending = vec![(String::new(), self.folder.clone())];
        let mut parts = BTreeMap::new();
        while let Some((prefix, folder)) = pending.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
                if name.starts_with('.') {
                    continue;
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push((format!("{prefix}{name}/"), path));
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
        let file = (self.open)(path).ok_or_else(unreadable)?;
        let mut bytes = Vec::new();
        file.take(MAX_SOURCE_BYTES + 1).read_to_end(&mut bytes).map_err(|_| unreadable())?;
        ensure!(
            bytes.len() as u64 <= MAX_SOURCE_BYTES,
            "Part '{name}' is over the limit of {}.",
            size(MAX_SOURCE_BYTES)
        );
        Ok(BASE64_STANDARD.encode(bytes))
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
