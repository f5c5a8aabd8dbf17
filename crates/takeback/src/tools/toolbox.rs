//! The tools on offer, and their calls as the policy sees them.

use serde_json::Value;
use takeback_policy::Arguments;

use super::tool::{SessionUse, Tool};
use crate::magic::Magic;
use crate::policy::{Judged, Signatures};

/// The name under which the policy judges the removal of a file. There is no such tool.
pub(crate) const DELETE_FILE: &str = "delete_file";

/// The tools on offer, and what they need in the sandbox.
#[derive(Default)]
pub(crate) struct Toolbox {
    tools: Vec<Tool>,
    pub packages: Vec<String>,
    /// The path and the source of each Python module.
    pub modules: Vec<(String, String)>,
    pub preload: Vec<String>,
    pub documents: Vec<Document>,
}

/// A page of text, offered as an MCP resource.
pub(crate) struct Document {
    pub uri: &'static str,
    pub name: &'static str,
    pub markdown: &'static str,
}

#[derive(Debug, thiserror::Error)]
#[error("Unknown tool '{0:.200}'. tools/list has those on offer, and --toolsets adds more.")]
pub(crate) struct UnknownTool(String);

impl Toolbox {
    /// Takes the place of an earlier tool of the same name.
    pub(crate) fn add(&mut self, tool: Tool) {
        match self.tools.iter_mut().find(|other| other.name() == tool.name()) {
            Some(other) => *other = tool,
            None => self.tools.push(tool),
        }
    }

    pub(crate) fn map(self, change: fn(Tool) -> Tool) -> Self {
        Self { tools: self.tools.into_iter().map(change).collect(), ..self }
    }

    pub(crate) fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter()
    }

    pub(crate) fn find(&self, name: &str) -> Result<&Tool, UnknownTool> {
        self.tools().find(|tool| tool.name() == name).ok_or_else(|| UnknownTool(name.to_owned()))
    }

    /// The names that a policy may use.
    pub(crate) fn signatures(&self) -> Signatures {
        let names = |tool: &Tool| tool.arguments().map(|(name, _)| name.clone()).collect();
        let removal = (DELETE_FILE.to_owned(), vec!["relpath".to_owned(), "session".to_owned()]);
        self.tools().map(|tool| (tool.name().to_owned(), names(tool))).chain([removal]).collect()
    }

    /// A call that does another tool's work must pass the rules of both.
    pub(crate) fn as_judged(&self, tool: &str, arguments: Arguments) -> Judged {
        let magic = Self::magic(tool, &arguments);
        if let Some((name, Value::Object(mut given))) = magic.map(|magic| magic.as_tool()) {
            given.extend(arguments.get("session").map(|handle| ("session".into(), handle.clone())));
            let also = vec![self.spell_out(tool, arguments)];
            return Judged { call: self.spell_out(name, given), also, is_follow_up: false };
        }
        let also = (tool == DELETE_FILE).then(|| self.spell_out("upload_file", arguments.clone()));
        let is_follow_up = self.find(tool).is_ok_and(|own| own.session == SessionUse::FollowsCell);
        Judged { call: self.spell_out(tool, arguments), also: Vec::from_iter(also), is_follow_up }
    }

    /// As one call that has each of these sets of arguments.
    pub(crate) fn as_judged_all(&self, tool: &str, calls: Vec<Arguments>) -> Judged {
        let mut calls = calls.into_iter().map(|arguments| self.spell_out(tool, arguments));
        let call = calls.next().unwrap_or_else(|| (tool.to_owned(), Arguments::new()));
        Judged { call, also: calls.collect(), is_follow_up: false }
    }

    /// The magic that a call consists of, if it is no cell.
    pub(crate) fn magic(tool: &str, arguments: &Arguments) -> Option<Magic> {
        let code = arguments.get("code").filter(|_| tool == "execute_ipython_cell");
        code.and_then(Value::as_str).and_then(Magic::parse)
    }

    /// Moving a folder is one call, of its path with a final slash. Each of its files is judged too.
    pub(crate) fn as_judged_folder(
        &self,
        tool: &str,
        arguments: Arguments,
        names: &[String],
    ) -> Judged {
        let (tool, mut arguments) = self.spell_out(tool, arguments);
        let folder = arguments["relpath"].as_str().unwrap_or_default();
        let folder = if folder.is_empty() { "./".to_owned() } else { format!("{folder}/") };
        let file = |name| {
            let mut arguments = arguments.clone();
            arguments["relpath"] = format!("{folder}{name}").into();
            self.spell_out(&tool, arguments)
        };
        let also = names.iter().map(file).collect();
        arguments["relpath"] = folder.into();
        Judged { call: (tool, arguments), also, is_follow_up: false }
    }

    /// Gives calls that mean the same the same arguments, so that a rule on one holds for all.
    fn spell_out(&self, tool: &str, mut arguments: Arguments) -> (String, Arguments) {
        let own = self.find(tool).ok();
        if own.is_some() || tool == DELETE_FILE {
            arguments.retain(|_, value| !value.is_null());
            own.iter().for_each(|own| own.fill_defaults(&mut arguments));
            if let Some(Value::String(path)) = arguments.get_mut("relpath") {
                *path = normalize(path);
            }
        }
        (tool.to_owned(), arguments)
    }
}

/// `/app/a/../b`, `./b` and `b` are one file.
fn normalize(relpath: &str) -> String {
    let mut parts = if relpath.starts_with('/') { Vec::new() } else { vec!["app"] };
    for part in relpath.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == ".." {
            parts.pop();
        } else {
            parts.push(part);
        }
    }
    match parts.split_first() {
        Some((&"app", inside)) => inside.join("/"),
        _ => format!("/{}", parts.join("/")),
    }
}
