//! The toolsets. A tool's handler parses its arguments, calls one thing, and words the reply.

pub(crate) mod cad;
pub(crate) mod core;
pub(crate) mod notebook;
mod reply;
mod tool;

pub(crate) use self::reply::Reply;
pub(crate) use self::tool::{Call, Effect, Seconds, Tool};
use crate::options::{Options, Toolset};

/// The tools on offer, and what they need in the sandbox.
#[derive(Default)]
pub(crate) struct Toolbox {
    tools: Vec<Tool>,
    pub packages: Vec<String>,
    pub preload: Vec<String>,
    pub documents: Vec<Document>,
}

/// A page of text, offered as an MCP resource.
pub(crate) struct Document {
    pub uri: &'static str,
    pub name: &'static str,
    pub markdown: &'static str,
}

impl Toolbox {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        let mut toolbox = Self::default();
        let is_on =
            |toolset| options.toolsets.iter().any(|on| [toolset, Toolset::All].contains(on));
        core::add_to(&mut toolbox);
        if is_on(Toolset::Notebook) || options.notebook.are_given() {
            notebook::add_to(&mut toolbox, &options.notebook)?;
        }
        if is_on(Toolset::Cad) || options.cad.name_a_library() {
            cad::add_to(&mut toolbox, &options.cad)?;
        }
        Ok(toolbox)
    }

    /// Takes the place of an earlier tool of the same name.
    pub(crate) fn add(&mut self, tool: Tool) {
        match self.tools.iter_mut().find(|other| other.name() == tool.name()) {
            Some(other) => *other = tool,
            None => self.tools.push(tool),
        }
    }

    pub(crate) fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter()
    }

    pub(crate) fn find(&self, name: &str) -> Result<&Tool, String> {
        self.tools().find(|tool| tool.name() == name).ok_or_else(|| {
            format!("Unknown tool '{name:.200}'. tools/list has those on offer, and --toolsets adds more.")
        })
    }
}
