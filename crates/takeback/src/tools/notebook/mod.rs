//! The notebook toolset: the agent's work as an `.ipynb` file, or live in JupyterLab.

mod answer;
mod edit;
mod location;
mod look;
mod open;
mod run;
mod runner;
mod sandbox_file;
mod sandbox_tools;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use self::answer::Answer;
use self::open::NotebookCall;
pub(crate) use self::sandbox_tools::beside_live_notebook;
use super::Effect::{self, Adds, Changes, Reads, RunsCode};
pub(crate) use super::notebook_flags::Flags;
use super::{Call, Reply, Tool, Toolbox};

pub(crate) fn add_to(toolbox: &mut Toolbox, flags: &Flags) -> anyhow::Result<()> {
    location::server_address(flags)?;
    let tools = [
        tool("ping", Reads, "Check that the notebook tools are ready.", look::ping),
        tool(
            "insert_and_execute_cell",
            RunsCode,
            "Add a cell, by default at the end, and run it if it is code. A cell that fails stays, with its error. \
             The notebook is saved after each change.",
            run::insert_and_execute_cell,
        ),
        tool(
            "run_cell",
            RunsCode,
            "Run the notebook's cell at an index, counted from 0.",
            run::run_cell,
        ),
        tool(
            "edit_cell_content",
            RunsCode,
            "Replace a cell's source and, by default, run it.",
            run::edit_cell_content,
        ),
        tool(
            "run_all_cells",
            RunsCode,
            "Restart and run the notebook, up to its first error. With from_index, go back to the state before \
             that cell instead, so slow cells above it are not repeated and no stale variable is left.",
            run::run_all_cells,
        ),
        tool(
            "get_cells_info",
            Reads,
            "List the notebook's cells with their sources.",
            look::get_cells_info,
        ),
        tool(
            "get_notebook_info",
            Reads,
            "The notebook's name, path, kernel and cell count.",
            look::get_notebook_info,
        ),
        tool(
            "get_cell_text_output",
            Reads,
            "A cell's output as text, errors included.",
            look::get_cell_text_output,
        ),
        tool("get_image_output", Reads, "Show a cell's plots and images.", look::get_image_output),
        tool(
            "set_slideshow_type",
            Changes,
            "Set or remove a cell's part in a slideshow.",
            edit::set_slideshow_type,
        ),
        tool(
            "save_notebook",
            Adds,
            "Save the notebook now, and get its path.",
            edit::save_notebook,
        ),
        tool(
            "open_notebook",
            Adds,
            "Work on another notebook, created if missing. Variables stay.",
            edit::open_notebook,
        )
        .with_check(|call, opening: &edit::Opening| location::check(call, &opening.path)),
        tool("delete_cell", Changes, "Remove a cell. Its variables stay.", edit::delete_cell),
        tool("move_cell", Changes, "Move a cell, with its outputs.", edit::move_cell),
    ];
    tools.into_iter().for_each(|tool| toolbox.add(tool));
    Ok(())
}

/// The handler runs in a task of its own, so a cancelled call still leaves the notebook in order.
fn tool<Arguments, Handling, Output>(
    name: &'static str,
    effect: Effect,
    description: &'static str,
    handler: fn(NotebookCall, Arguments) -> Handling,
) -> Tool
where
    Arguments: DeserializeOwned + JsonSchema + Send + 'static,
    Handling: Future<Output = anyhow::Result<Output>> + Send + 'static,
    Output: Into<Reply> + Send + 'static,
{
    let handle = move |call: Call, arguments| async move {
        let call = NotebookCall::of(call).await;
        let _cancel_when_dropped = call.cancelled.clone().drop_guard();
        Ok(tokio::spawn(handler(call, arguments)).await??.into())
    };
    let mut tool = Tool::new(name, effect, description, handle)
        .with_error_reply(|message| Answer::error(&message).into());
    if effect == RunsCode {
        tool = tool.with_running_reply(|part| Answer::running(&part).into());
        tool.runs_a_cell = run::runs_a_cell;
    }
    tool
}
