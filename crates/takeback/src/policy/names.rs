//! Checks the names in a policy against a server's real tools.

use std::collections::BTreeMap;

use takeback_policy::{Mention, Policy};

/// Each tool's arguments. The list is empty where they are not known.
pub(crate) type Signatures = BTreeMap<String, Vec<String>>;

/// These are warnings and not errors, as one file may serve several servers.
pub(crate) fn unknown_names(policy: &Policy, tools: &Signatures) -> Vec<String> {
    let check = |Mention { line, tool, argument }| match (tools.get(tool), argument) {
        (None, None) => Some(format!("line {line}: this server has no tool {tool}.")),
        (Some(known), Some(argument))
            if !known.is_empty() && known.iter().all(|name| name != argument) =>
        {
            Some(format!("line {line}: {tool} has no argument {argument}."))
        }
        _ => None,
    };
    policy.mentions().into_iter().filter_map(check).collect()
}
