//! `takeback demo`: the main job, through a real MCP connection to a second takeback.

use std::ffi::OsString;
use std::fmt::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, ensure};
use rmcp::model::CallToolRequestParams;
use rmcp::service::RunningService;
use rmcp::{RoleClient, ServiceExt};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Flags for the server, as `takeback mcp` takes them.
    #[arg(value_name = "FLAGS", trailing_var_arg = true, allow_hyphen_values = true)]
    pub flags: Vec<OsString>,
}

pub(crate) async fn run(Options { flags }: Options) -> anyhow::Result<()> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let (input, output) = (folder.path().join("readings.csv"), folder.path().join("summary.txt"));
    std::fs::write(&input, readings())?;
    // The demo leaves no saved session among the user's own.
    let store = tempfile::tempdir().context("cannot make a temporary folder")?;
    let start = || Agent::start(folder.path(), store.path(), &flags);
    let agent = start().await?;

    heading("Upload a file and build some state. The first call waits for Python.");
    agent
        .call("upload_file", json!({"relpath": "readings.csv", "local_path": input}), SUCCEEDS)
        .await?;
    let loaded = agent.cell(json!({"code": include_str!("load.py").trim_end()}), SUCCEEDS).await?;

    heading("A cell destroys the data, then segfaults.");
    agent
        .cell(json!({"code": "levels.clear()\nimport ctypes; ctypes.string_at(0)"}), FAILS)
        .await?;

    heading("Another hangs in C, where no signal can reach it.");
    agent.cell(json!({"code": "rows = None\nsum(range(10**13))", "timeout": 1}), FAILS).await?;

    heading("The data is still there, and the pool's threads still run.");
    agent.expect_state(&loaded).await?;

    heading("Make a mistake, see what it changed, and take it back.");
    agent.call("save_snapshot", json!({"name": "loaded"}), SUCCEEDS).await?;
    agent.cell(json!({"code": "levels[70] = -999"}), SUCCEEDS).await?;
    agent.call("diff_snapshot", json!({"snapshot_a": "loaded"}), SUCCEEDS).await?;
    agent.call("undo", json!({}), SUCCEEDS).await?;

    heading("Try something in a branch. The parent does not see it.");
    let branch: Value =
        serde_json::from_str(&agent.call("fork_session", json!({}), SUCCEEDS).await?)?;
    let code = "levels = [level for level in levels if level > 9]\nlen(levels)";
    agent.cell(json!({"code": code, "session": branch["session"]}), SUCCEEDS).await?;

    heading("Save the session, and end the server.");
    agent.call("save_session", json!({"name": "tides"}), SUCCEEDS).await?;
    agent.end().await?;

    heading("Start another server, and go on. Even the pool's threads are back.");
    let agent = start().await?;
    agent.call("resume_session", json!({"name": "tides"}), SUCCEEDS).await?;
    agent.expect_state(&loaded).await?;

    heading("Write the result in the parent, and download it.");
    let code = "with open('summary.txt', 'w') as file:\n    print(len(levels), 'levels from', min(levels), 'to', max(levels), file=file)";
    agent.cell(json!({"code": code}), SUCCEEDS).await?;
    agent
        .call("download_file", json!({"relpath": "summary.txt", "local_path": output}), SUCCEEDS)
        .await?;
    println!("\nThe downloaded file says: {}", std::fs::read_to_string(output)?.trim_end());

    agent.end().await
}

const SUCCEEDS: bool = false;
const FAILS: bool = true;

struct Agent {
    client: RunningService<RoleClient, ()>,
    server: Child,
}

impl Agent {
    async fn start(folder: &Path, store: &Path, flags: &[OsString]) -> anyhow::Result<Self> {
        let mut server = Command::new(std::env::current_exe()?)
            .args(["mcp".as_ref(), "--workspace".as_ref(), folder.join("app").as_os_str()])
            .args(["--allowed-dir".as_ref(), folder.as_os_str()])
            .args(["--session-store".as_ref(), store.as_os_str()])
            .args(["--saved-sessions", "0"])
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let streams =
            server.stdout.take().zip(server.stdin.take()).context("the server has no pipes")?;
        Ok(Self { client: ().serve(streams).await.context("the server did not start")?, server })
    }

    async fn end(mut self) -> anyhow::Result<()> {
        self.client.cancel().await?;
        self.server.wait().await?;
        Ok(())
    }

    /// `loaded` is what the first cell printed.
    async fn expect_state(&self, loaded: &str) -> anyhow::Result<()> {
        let code = "print(len(rows), 'readings, mean', round(pool.submit(statistics.mean, levels).result(), 3))";
        let printed = self.cell(json!({"code": code}), SUCCEEDS).await?;
        ensure!(printed == loaded, "the state did not survive");
        Ok(())
    }

    async fn cell(&self, arguments: Value, fails: bool) -> anyhow::Result<String> {
        self.call("execute_ipython_cell", arguments, fails).await
    }

    async fn call(
        &self,
        tool: &'static str,
        arguments: Value,
        fails: bool,
    ) -> anyhow::Result<String> {
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        let shown = arguments.iter().filter(|(name, _)| *name != "code");
        let shown: Vec<_> = shown.map(|(name, value)| format!("{name}={value}")).collect();
        println!("  {tool}({})", shown.join(", "));
        for line in arguments.get("code").and_then(Value::as_str).unwrap_or_default().lines() {
            println!("    >>> {line}");
        }
        let start = Instant::now();
        let result = self
            .client
            .call_tool(CallToolRequestParams::new(tool).with_arguments(arguments))
            .await?;
        let milliseconds = start.elapsed().as_secs_f64() * 1000.0;
        let texts: Vec<_> = result
            .content
            .iter()
            .filter_map(|block| block.as_text())
            .map(|block| block.text.as_str())
            .collect();
        texts.iter().flat_map(|text| text.lines()).for_each(|line| println!("    {line}"));
        println!("    ({milliseconds:.1} ms)");
        ensure!(
            result.is_error.unwrap_or(false) == fails,
            "that was not the reply expected. Run `takeback doctor`."
        );
        Ok(texts.first().copied().unwrap_or_default().to_owned())
    }
}

fn heading(text: &str) {
    println!("\n{text}");
}

/// A made-up tide, read once a minute for a week.
fn readings() -> String {
    (0..7 * 24 * 60).fold("minute,level\n".to_owned(), |mut csv, minute| {
        let _ = writeln!(csv, "{minute},{:.2}", 6.0 + 4.0 * (f64::from(minute) / 118.6).sin());
        csv
    })
}
