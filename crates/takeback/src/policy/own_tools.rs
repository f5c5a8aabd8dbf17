//! What the policy gains from knowing takeback's own tools, as it cannot know a proxied server's.

use serde_json::Value;
use takeback_policy::{Arguments, Policy};

use crate::serve::DELETE_FILE;
use crate::tools::Toolbox;

/// Gives calls that mean the same the same arguments, so that a rule on one holds for all.
pub(crate) fn spell_out(toolbox: &Toolbox, tool: &str, arguments: &mut Arguments) {
    let own = toolbox.find(tool);
    if own.is_err() && tool != DELETE_FILE {
        return;
    }
    arguments.retain(|_, value| !value.is_null());
    own.iter().for_each(|own| own.fill_defaults(arguments));
    if let Some(Value::String(path)) = arguments.get_mut("relpath") {
        *path = plainly_spelt(path);
    }
}

/// These are doubts and not errors, as one file may serve several toolsets.
pub(super) fn unknown_names(policy: &Policy, toolbox: &Toolbox) -> impl Iterator<Item = String> {
    policy.mentions().into_iter().filter_map(|mention| {
        let (line, name) = (mention.line, mention.tool);
        match (toolbox.find(name), mention.argument) {
            (Err(_), None) if name != DELETE_FILE => {
                Some(format!("line {line}: this server has no tool {name}."))
            }
            (Ok(tool), Some(argument)) if tool.arguments().all(|(known, _)| known != argument) => {
                Some(format!("line {line}: {name} has no argument {argument}."))
            }
            _ => None,
        }
    })
}

/// `/app/a/../b`, `./b` and `b` are one file.
fn plainly_spelt(relpath: &str) -> String {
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
