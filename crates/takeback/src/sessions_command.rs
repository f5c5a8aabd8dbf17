//! `takeback sessions`: lists, shows and deletes saved sessions.

use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use takeback_sandbox::Report;
use takeback_session::{Archive, Handles, Storage, wording};
use takeback_store::{Error, Listed, Manifest, Name, Saves, Summary};
use takeback_wire::{list, size};

use crate::options::StoreOption;

/// How often `delete` tries to free the space, a tenth of a second apart.
const COLLECT_ATTEMPTS: usize = 30;

#[derive(Args)]
pub(crate) struct SessionsCommand {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the saved sessions, newest first.
    List(Common),
    /// Print a saved session's cells.
    Show(Named),
    /// Delete a saved session, and what only it holds.
    Delete(Named),
}

#[derive(Args)]
struct Named {
    #[arg(value_parser = Name::new)]
    name: Name,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    #[command(flatten)]
    store: StoreOption,
    /// A name in the --token-file of `takeback serve`. Default: your own saves.
    #[arg(long, value_name = "NAME")]
    grant: Option<String>,
    /// Print JSON, for programs.
    #[arg(long)]
    json: bool,
}

impl SessionsCommand {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (Action::List(common)
        | Action::Show(Named { common, .. })
        | Action::Delete(Named { common, .. })) = &self.action;
        if let Some(folder) = common.store.folder.as_ref().filter(|folder| !folder.is_dir()) {
            bail!("cannot use '{}' as --session-store: there is no such folder", folder.display());
        }
        let (store, grant) = (common.store.open()?, common.grant.as_deref());
        let saves = store.saves(grant);
        let storage = Storage::start(store, None, None, None);
        let report: Report = Arc::new(|line| eprintln!("{line}"));
        storage.await_stopping(&report).await;
        let (text, value) = match &self.action {
            Action::List(_) => listing(&saves.list()?),
            Action::Show(Named { name, .. }) => {
                showing(name, &saves.manifest(name).map_err(|error| about(name, "show", error))?)
            }
            Action::Delete(Named { name, .. }) => {
                let archive = Archive::new(storage, grant, None, Handles::OneServer);
                delete(&archive, &saves, name).await?
            }
        };
        let text = if common.json { format!("{value:#}") } else { printable(&text) };
        match writeln!(std::io::stdout(), "{text}") {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn listing(all: &[Listed]) -> (String, Value) {
    let width = all.iter().map(|save| save.name.as_str().chars().count()).fold(4, usize::max);
    let mut text = format!("{:width$}  {:20}  CELLS     SIZE  VARIABLES", "NAME", "SAVED");
    let mut values = Vec::new();
    for Listed { name, summary } in all {
        text += &format!("\n{:width$}  ", name.as_str());
        match summary {
            Ok(summary) => {
                let (time, cells) = (summary.time_as_text(), summary.cells);
                let (bytes, variables) = (size(summary.bytes), list(&summary.variables, ", "));
                text += &format!("{time}  {cells:5}  {bytes:>7}  {variables}");
                values.push(described(name, summary));
            }
            Err(error) => {
                text += &format!("cannot be read: {error}");
                values.push(json!({"name": name.as_str(), "error": error.to_string()}));
            }
        }
    }
    (if all.is_empty() { "There are no saved sessions.".to_owned() } else { text }, values.into())
}

/// The text is a script, in the format that editors and Jupytext take as cells.
fn showing(name: &Name, Manifest { summary, contents, .. }: &Manifest) -> (String, Value) {
    let mut text = format!("# '{name}', saved at {}", summary.time_as_text());
    for (index, cell) in contents.cells.iter().enumerate() {
        let mark =
            if contents.failed_cells.contains(&index) { " failed or interrupted" } else { "" };
        text += &format!("\n\n# %%{mark}\n{}", cell.trim_end());
    }
    if let Some(cell) = &contents.unfinished_cell {
        text += &format!("\n\n# %% unfinished, and not in the saved state\n{}", cell.trim_end());
    }
    let mut value = described(name, summary);
    value["cells"] = json!(contents.cells);
    value["failed_cells"] = json!(contents.failed_cells);
    value["unfinished_cell"] = json!(contents.unfinished_cell);
    (text, value)
}

async fn delete(archive: &Archive, saves: &Saves, name: &Name) -> anyhow::Result<(String, Value)> {
    let report: Report = Arc::new(|_| ());
    // On a full disk there may be no room for a claim, and deleting must still work.
    let claim = archive.claim(name, false, &report).await.ok();
    if let Some(Err(holder)) = &claim {
        bail!("'{name}' is the --session of {}; stop that first", wording::server(holder));
    }
    saves.delete(name).map_err(|error| about(name, "delete", error))?;
    drop(claim);
    let mut text = format!("Deleted '{name}'.");
    for attempt in 1..=COLLECT_ATTEMPTS {
        if saves.collect().context("it is deleted, but its pieces are still on the disk")? {
            break;
        } else if attempt == COLLECT_ATTEMPTS {
            text += " A server is using the store, so its pieces stay until `takeback cleanup`.";
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok((text, json!({"deleted": name.as_str()})))
}

fn described(name: &Name, summary: &Summary) -> Value {
    json!({
        "name": name.as_str(),
        "saved_at": summary.time_as_text(),
        "cells": summary.cells,
        "bytes": summary.bytes,
        "variables": summary.variables,
        "automatic": name.is_automatic(),
        "session": summary.handle,
        "workspace": summary.workspace,
    })
}

fn about(name: &Name, verb: &str, error: Error) -> anyhow::Error {
    match error {
        Error::NotFound => anyhow::anyhow!(
            "there is no saved session named '{name}'; `takeback sessions list` shows them"
        ),
        error => anyhow::anyhow!("cannot {verb} '{name}': {error}"),
    }
}

/// A cell's text must not be able to steer the terminal.
fn printable(text: &str) -> String {
    let show = |each: char| match each {
        '\n' | '\t' => each.to_string(),
        _ if each.is_control() => each.escape_default().to_string(),
        _ => each.to_string(),
    };
    text.replace("\r\n", "\n").chars().map(show).collect()
}
