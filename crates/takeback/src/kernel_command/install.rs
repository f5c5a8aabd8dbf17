//! `takeback kernel install`: writes the kernel spec that makes Jupyter offer takeback.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{ArgMatches, Args};
use serde_json::json;

use super::flags::is_given;
use crate::jupyter::IMPLEMENTATION;
use crate::options::Options;

#[derive(Args)]
#[group(skip)]
#[command(mut_args = super::flags::hide_if_about_tools)]
pub(crate) struct Arguments {
    /// The name that notebooks store. Use several to have kernels with different flags.
    #[arg(long, default_value = "takeback")]
    name: String,
    /// The name in Jupyter's menus. Default: Python (NAME).
    #[arg(long, value_name = "TEXT")]
    display_name: Option<String>,
    /// Install under DIR/share/jupyter, such as in a virtual environment. Default: for this user.
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub(super) fn install(arguments: &Arguments, given: &ArgMatches) -> anyhow::Result<()> {
    let name = arguments.name.to_ascii_lowercase();
    let is_allowed = |each: char| each.is_ascii_alphanumeric() || "._-".contains(each);
    ensure!(
        name.starts_with(|each: char| each.is_ascii_alphanumeric()) && name.chars().all(is_allowed),
        "--name must start with a letter or digit, and hold only those, '.', '_' and '-'"
    );
    let program = std::env::current_exe().context("cannot find the takeback program")?;
    let mut argv = vec![program.display().to_string()];
    argv.extend(["kernel", "run", "--connection-file", "{connection_file}"].map(String::from));
    argv.extend(session_flags(given)?);

    let display_name = arguments.display_name.clone().unwrap_or_else(|| format!("Python ({name})"));
    let spec = json!({
        "argv": argv,
        "display_name": display_name,
        "language": "python",
        "interrupt_mode": "message",
        "metadata": {"debugger": false, IMPLEMENTATION: {"version": env!("CARGO_PKG_VERSION")}},
    });
    let data = match &arguments.prefix {
        Some(prefix) => prefix.join("share/jupyter"),
        None => user_data_folder().context("there is no home folder; use --prefix")?,
    };
    let folder = data.join("kernels").join(&name);
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(folder.join("kernel.json"), format!("{spec:#}\n")))
        .with_context(|| format!("cannot write the kernel spec in {}", folder.display()))?;
    println!(
        "Installed the kernel '{name}' in {}. Jupyter lists it as \"{display_name}\".",
        folder.display()
    );
    Ok(())
}

/// The flags of [`Options`] as they were given. Paths are made absolute, as the kernel starts elsewhere.
fn session_flags(given: &ArgMatches) -> anyhow::Result<Vec<String>> {
    let mut flags = Vec::new();
    for flag in Options::augment_args(clap::Command::new("")).get_arguments() {
        let id = flag.get_id().as_str();
        let Some(long) = flag.get_long().filter(|_| is_given(flag, given)) else {
            continue;
        };
        if !flag.get_action().takes_values() {
            flags.push(format!("--{long}"));
            continue;
        }
        let kind = flag.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
        for value in given.get_raw(id).into_iter().flatten() {
            let value = value.to_str().with_context(|| format!("--{long} is not valid Unicode"))?;
            // A bare --python is looked up in PATH, and a bare --with is a package's name.
            let is_path = match kind {
                "PATH" => value.contains('/'),
                "PACKAGE" => value.starts_with('.'),
                _ => matches!(kind, "DIR" | "FILE") || kind.starts_with("HOST:"),
            };
            let value = if is_path && !value.starts_with('~') {
                std::path::absolute(value)?.display().to_string()
            } else {
                value.into()
            };
            flags.push(format!("--{long}={value}"));
        }
    }
    Ok(flags)
}

/// Where `jupyter --data-dir` points.
fn user_data_folder() -> Option<PathBuf> {
    let named =
        |variable| std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = |folder: &str| Some(std::env::home_dir()?.join(folder));
    named("JUPYTER_DATA_DIR").or_else(|| match cfg!(target_os = "macos") {
        true => in_home("Library/Jupyter"),
        false => Some(named("XDG_DATA_HOME").or_else(|| in_home(".local/share"))?.join("jupyter")),
    })
}
