//! `takeback doctor`: tries each part for real, with the flags that the server would get.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use takeback_sandbox::network::Mode;
use takeback_sandbox::{DataFolder, Docker, PackageIndex};
use takeback_session::{Cause, DEFAULT_SESSION, Session, wording};
use takeback_wire::{Call, Cell, Place, Started, size};

use crate::app::{App, Surroundings};
use crate::options::{Options, SandboxKind};

const TIMEOUT: Duration = Duration::from_secs(60);

/// What build123d's geometry kernel links to, and the Debian and Fedora packages that have it.
const CAD_LIBRARIES: [(&str, &str, &str); 3] = [
    ("libGL.so.1", "libgl1", "libglvnd-glx"),
    ("libX11.so.6", "libx11-6", "libX11"),
    ("libexpat.so.1", "libexpat1", "expat"),
];

enum Finding {
    Works(String),
    /// Worth knowing, but takeback runs.
    Note(String),
}

/// Prints findings as they come, and remembers whether any part failed.
#[derive(Default)]
struct Report {
    has_fault: bool,
}

pub(crate) async fn run(mut options: Options) -> anyhow::Result<ExitCode> {
    // Its own cells are nobody's work.
    (options.saves.budget, options.saves.session) = (0, None);
    let app = App::new(options, Surroundings::default())?;
    let registry = app.new_registry();
    let session = registry.session(DEFAULT_SESSION, Arc::new(|_| ()))?;
    let mut report = Report::default();
    match session.started().await {
        Err(error) => report.add("start", Err(error.into())),
        Ok(started) => {
            report.add("sandbox", Ok(sandbox(&app)));
            report.add("python", python(&session, &started).await);
            report.add("snapshots", snapshots(&app.options, &session, &started).await);
            report.add("packages", packages(&app.options, &session).await);
            report.add("cad", cad(&session).await);
        }
    }
    report.add("files", files());
    report.add("docker", Ok(docker()));
    Ok(if report.has_fault { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Report {
    fn add(&mut self, part: &str, finding: anyhow::Result<Finding>) {
        self.has_fault |= finding.is_err();
        let (mark, text) = match finding {
            Ok(Finding::Works(text)) => ("ok", text),
            Ok(Finding::Note(text)) => ("note", text),
            Err(error) => ("FAIL", format!("{error:#}")),
        };
        println!("{mark:<5}{part:<11}{}", text.replace('\n', &format!("\n{:16}", "")));
    }
}

fn sandbox(app: &App) -> Finding {
    let kind = app.options.sandbox_kind();
    let name =
        kind.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    match app.backend.caveat() {
        Some(caveat) => Finding::Note(caveat),
        None if kind == SandboxKind::Local => {
            Finding::Works(format!("{name}, with namespaces and seccomp"))
        }
        None => Finding::Works(name),
    }
}

async fn python(session: &Session, started: &Started) -> anyhow::Result<Finding> {
    let failures: Vec<_> = started.failed_preloads.iter().map(wording::failed_preload).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    let name = format!("CPython {}", started.python_version);
    Ok(match ask::<Option<String>>(session, "uncompiled_packages", json!({})).await? {
        None => Finding::Works(name),
        Some(folder) => Finding::Note(format!(
            "{name} starts slowly, as its packages have no bytecode.\n\
             With that Python, run: python -m compileall -q '{folder}'"
        )),
    })
}

async fn snapshots(
    options: &Options,
    session: &Session,
    started: &Started,
) -> anyhow::Result<Finding> {
    if options.no_snapshots {
        return Ok(Finding::Note("off, by --no-snapshots".into()));
    }
    if let Some(reason) = started.snapshots_off.as_ref().map(wording::snapshot_error) {
        bail!(
            "off, so a crash loses all variables: {reason}\n\
             They need a Python that is built for glibc; try another --python, or --sandbox docker."
        );
    }
    let run = |code: &str| {
        session.execute(Cell { code: code.to_owned(), timeout: Some(TIMEOUT), ..Cell::default() })
    };
    run("import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); n = pool.submit(int, 41)")
        .await?;
    let crash = run("n = None; import ctypes; ctypes.string_at(0)").await?;
    ensure!(
        crash.failure.is_some_and(|failure| failure.cause == Cause::Crash),
        "no crash was seen"
    );
    let after = run("pool.submit(lambda: n.result() + 1).result()").await?;
    ensure!(after.text == "42", "the state did not come back after a crash:\n{}", after.text);
    Ok(Finding::Works("variables and threads came back after a crash".into()))
}

async fn packages(options: &Options, session: &Session) -> anyhow::Result<Finding> {
    let hosts = PackageIndex::of_host().hosts().join(", ");
    if hosts.is_empty() || options.network == Some(Mode::None) {
        return Ok(Finding::Note("cells reach no package index; install with --with".into()));
    }
    Ok(match ask::<Option<String>>(session, "index_fault", json!({})).await? {
        None => Finding::Works(format!("pip in the sandbox reaches {hosts}")),
        Some(fault) => Finding::Note(format!(
            "pip in the sandbox does not reach {hosts}: {fault}\n\
             Check `pip config list` on the host. An index with a password needs --index-credentials."
        )),
    })
}

async fn cad(session: &Session) -> anyhow::Result<Finding> {
    let names = json!({ "names": CAD_LIBRARIES.map(|(library, ..)| library) });
    let missing: Vec<String> = ask(session, "missing_libraries", names).await?;
    let is_missing =
        |(library, ..): &(&str, &str, &str)| missing.iter().any(|name| name == library);
    let (debian, fedora): (Vec<_>, Vec<_>) = CAD_LIBRARIES
        .into_iter()
        .filter(is_missing)
        .map(|(_, debian, fedora)| (debian, fedora))
        .unzip();
    if missing.is_empty() {
        return Ok(Finding::Works("the system libraries that build123d needs are there".into()));
    }
    Ok(Finding::Note(format!(
        "--toolsets cad needs {}.\nDebian, Ubuntu: apt-get install {}\nFedora, RHEL: dnf install {}",
        missing.join(", "),
        debian.join(" "),
        fedora.join(" ")
    )))
}

fn files() -> anyhow::Result<Finding> {
    let data = DataFolder::open()?;
    let [workspaces, copies] = data.size_of_users_files().map(size);
    Ok(Finding::Works(format!(
        "default workspaces hold {workspaces}, and set-aside copies {copies}, in {}\n\
         They stay until you run `takeback cleanup` with --workspaces AGE or --set-aside AGE.",
        data.path().display()
    )))
}

fn docker() -> Finding {
    match Docker::version() {
        Ok(version) => Finding::Works(format!("the daemon answers, version {version}")),
        Err(error) => Finding::Note(format!("--sandbox docker will not work: {error}")),
    }
}

/// Calls a function of the kernel's `doctor` module.
async fn ask<T: DeserializeOwned>(
    session: &Session,
    function: &str,
    arguments: Value,
) -> anyhow::Result<T> {
    let function = format!("doctor.{function}");
    let (outcome, _) =
        session.call(Call { function, arguments, timeout: TIMEOUT, place: Place::Live }).await?;
    if let Some(failure) = outcome.failure {
        bail!("{}", failure.summary.unwrap_or(failure.error.traceback));
    }
    serde_json::from_value(outcome.value).context("the sandbox gave an unexpected answer")
}
