//! `takeback policy` and `takeback approvals`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use clap::{Args, FromArgMatches, Subcommand};
use takeback_policy::{Approval, Arguments, Format, Gate, Settings, Store, Verdict};

use crate::options::Options;
use crate::policy::{StateDir, unknown_names};
use crate::tools::Toolbox;

#[derive(Subcommand)]
pub(crate) enum PolicyCommand {
    /// Report every error in a policy file, and show the decision for a sample call.
    Check {
        /// The policy, in JSON or YAML.
        file: PathBuf,
        /// Decide a call of this tool, with all counters at zero; exit with 3 if it would not run.
        #[arg(long, value_name = "NAME")]
        tool: Option<String>,
        /// The sample call's arguments, as a JSON object.
        #[arg(long, value_name = "JSON", requires = "tool", value_parser = parse_arguments)]
        args: Option<Arguments>,
    },
    /// Print the JSON Schema of policy files, for an editor.
    Schema,
}

impl PolicyCommand {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let Self::Check { file, tool, args } = self else {
            print!("{}", takeback_policy::SCHEMA);
            return Ok(ExitCode::SUCCESS);
        };
        let gate = Gate::open(Settings { policy: Some(&file), ..Settings::default() })?;
        let policy = gate.policy().context("no policy was loaded")?;
        match policy.format {
            Format::Gateway => println!("The policy is valid, in the gateway format."),
            Format::Intercept => println!("The policy is valid, in Intercept's format."),
        }
        let toolbox = every_tool()?;
        for warning in unknown_names(&policy, &toolbox.signatures()) {
            eprintln!("Unless it is for `takeback proxy`, check {warning}");
        }
        let Some(tool) = &tool else { return Ok(ExitCode::SUCCESS) };

        let judged = toolbox.as_judged(tool, args.unwrap_or_default());
        match gate.admit(&judged.local_call(), None) {
            Verdict::Allow(_) => {
                println!("Decision: allow");
                return Ok(ExitCode::SUCCESS);
            }
            Verdict::Deny(denial) => println!("Decision: deny, by {}\n{denial}", denial.rule),
            Verdict::Ask(approval) => println!("Decision: ask a person, by {}", approval.rule),
        }
        Ok(ExitCode::from(3))
    }
}

#[derive(Args)]
#[command(mut_arg("state_dir", |flag| flag.global(true)))]
pub(crate) struct ApprovalsCommand {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    state_dir: StateDir,
}

#[derive(Subcommand)]
enum Action {
    /// Show the calls that wait for a person, with their arguments.
    List,
    /// Let a call through, once.
    Approve {
        /// The id from the refusal, or from `takeback approvals list`.
        id: String,
    },
    /// Refuse a call.
    Deny {
        /// The id from the refusal, or from `takeback approvals list`.
        id: String,
    },
}

impl ApprovalsCommand {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let folder = self.state_dir.path()?;
        let exists = folder.join(Store::FILE_NAME).exists();
        let hint = "give the same --state-dir as the server";
        ensure!(
            exists || !self.state_dir.is_given(),
            "{} holds no state; {hint}",
            folder.display()
        );
        let (store, now) = (Store::open(&folder)?, SystemTime::now());
        let decide = |id: &str, approved| {
            store.decide(&id.trim().to_lowercase(), approved, now)?.with_context(|| {
                let folder = folder.display();
                format!("no call waits under the id {id} in {folder}: it was used or has expired, or else {hint}")
            })
        };
        let approvals = match &self.action {
            Action::List => store.approvals(now)?,
            Action::Approve { id } => vec![decide(id, true)?],
            Action::Deny { id } => vec![decide(id, false)?],
        };
        let entries: Vec<_> = approvals.iter().map(|approval| entry(approval, now)).collect();
        println!(
            "{}",
            if entries.is_empty() { "No call is waiting.".into() } else { entries.join("\n\n") }
        );
        Ok(ExitCode::SUCCESS)
    }
}

fn every_tool() -> anyhow::Result<Toolbox> {
    let flags = Options::augment_args(clap::Command::new("check"));
    let chosen = flags.try_get_matches_from(["check", "--toolsets", "all"])?;
    crate::app::toolbox(&Options::from_arg_matches(&chosen)?)
}

fn parse_arguments(text: &str) -> serde_json::Result<Arguments> {
    serde_json::from_str(text)
}

fn entry(approval: &Approval, now: SystemTime) -> String {
    let status = match approval.approved {
        None => "waiting",
        Some(true) => "approved for one use",
        Some(false) => "denied",
    };
    let minutes = approval.expires.duration_since(now).unwrap_or_default().as_secs().div_ceil(60);
    format!("{}: {status}, expires in {minutes} min\n{}", approval.id, approval.describe())
}
