//! Reading a policy file, in either format.

mod document;
mod gateway;
mod intercept;
mod problem;
mod reader;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::policy::Section;
use crate::{Format, Policy};
use document::Node;
pub use problem::{MAX_SIZE, Problem};
use reader::{Fields, Reader};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read the policy {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("the policy {0} does not load:{lines}", lines = indented(.1))]
    Invalid(PathBuf, Vec<Problem>),
}

impl Policy {
    /// Reads JSON or YAML. The error holds every problem, in the order of their lines.
    pub fn parse(bytes: &[u8]) -> Result<Self, Vec<Problem>> {
        let root = document::parse(bytes).map_err(|problem| vec![problem])?;
        let mut reader = Reader::default();
        let policy = read_policy(&mut reader, &root);
        reader.finish(policy)
    }
}

/// Reads one byte past the limit at most, which is enough for the parser to refuse the file.
pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>, LoadError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| LoadError::Unreadable(path.into(), error))?;
    Ok(bytes)
}

fn read_policy(reader: &mut Reader, root: &Node) -> Option<Policy> {
    let keys = ["version", "description", "default", "hide", "tools", "all_tools", "$schema"];
    let top = reader.fields(root, "the policy", &keys)?;
    if let Some(version) = reader.required(&top, "version")
        && !matches!(version.scalar_text().as_deref(), Some("1"))
    {
        reader.complain(version, format!("version must be \"1\", not {version}"));
    }
    reader.optional_text(&top, "description");

    let tools = top.get("tools").map(|tools| reader.entries(tools, "tools")).unwrap_or_default();
    let format = detect_format(&top, &tools);
    let default = match format {
        Format::Gateway => reader.required(&top, "default"),
        Format::Intercept => top.get("default"),
    };
    let allows_unlisted = default
        .and_then(|node| reader.choice(node, "default", &[("allow", true), ("deny", false)]))
        .unwrap_or(true);
    let hide = reader.list(&top, "hide");
    let hidden =
        hide.iter().filter_map(|node| Some((hidden_name(reader, node)?, node.line))).collect();

    let mut policy = Policy { format, allows_unlisted, hidden, ..Policy::default() };
    match format {
        Format::Gateway => gateway::read(reader, &top, &tools, &mut policy),
        Format::Intercept => intercept::read(reader, &top, &tools, &mut policy),
    }
    index_counters(&mut policy);
    Some(policy)
}

fn hidden_name(reader: &mut Reader, node: &Node) -> Option<String> {
    let name = reader.text(node, "a name in hide")?;
    if name != "*" && name.contains('*') {
        reader.complain(node, "hide takes no pattern; list each tool, or give \"*\" for all");
    }
    Some(name)
}

/// Only Intercept's format may leave out `default`, which then allows all. So a file is taken to
/// be Intercept's only on evidence: it has `rules`, or it does nothing but hide tools.
fn detect_format(top: &Fields<'_>, tools: &[(String, &Node)]) -> Format {
    let only_hides =
        tools.is_empty() && top.get("all_tools").is_none() && top.get("hide").is_some();
    if only_hides || tools.iter().any(|(_, tool)| tool.has_key("rules")) {
        Format::Intercept
    } else {
        Format::Gateway
    }
}

fn index_counters(policy: &mut Policy) {
    let sections = policy.tools.values().chain([&policy.all_tools]);
    for limit in sections.flat_map(|section: &Section| &section.limits) {
        let counter = policy.counters.entry(limit.counter.clone()).or_default();
        counter.longest_window = counter.longest_window.max(limit.window.seconds);
        if !counter.scopes.contains(&limit.scope) {
            counter.scopes.push(limit.scope);
        }
    }
}

fn indented(problems: &[Problem]) -> String {
    problems.iter().map(|Problem { line, message }| format!("\n  line {line}: {message}")).collect()
}
