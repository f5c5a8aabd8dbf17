//! Finds and makes images.
//!
//! An image is made by running takeback in its base and committing the result. A Dockerfile would
//! need BuildKit to keep the index's password out of the image, and a second way to make the
//! Python environment.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use super::account::STAND_IN;
use super::cli::{self, Container};
use super::prepare::{self, Recipe};
use crate::guest::{HOME, PROGRAM};
use crate::python::digest;
use crate::{DataFolder, GUEST_WORKSPACE, PackageIndex, Report, command};

/// The image that `takeback build` makes and `--sandbox docker` runs, unless told otherwise.
pub const DEFAULT_TAG: &str = "takeback";
pub const DEFAULT_BASE: &str = "python:3.13-slim";

/// Images that a server made for itself, from another and the `--with` packages.
const DERIVED: &str = "takeback-derived";
const LAYOUT: (&str, &str) = ("takeback.layout", "1");

/// Docker and Podman add these to a container, in either case, from their own settings.
const PROXY_VARIABLES: [&str; 5] =
    ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"];

/// An image that is present.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Image {
    pub id: String,
    config: Config,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    env: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
}

/// Makes the image `tag` from `base`, which must have CPython. Blocks.
pub fn build_image(
    tag: &str,
    base: &str,
    packages: &[String],
    report: &Report,
) -> anyhow::Result<()> {
    check_name(tag)?;
    let base_id = Image::obtain(base, report)?.id;
    let packages = crate::python::checked_packages(packages)?;
    let data = DataFolder::open()?;
    let mut variables = proxies(&data, &base_id)?;
    let container = Container::reserve(&data, "build")?;

    let mut run = cli::docker(&["run", "--interactive", "--name", &container.name, "--user=0:0"]);
    // The index is then reached just as the host's pip reaches it.
    run.args(["--network=host", "--log-driver=none", "--entrypoint=/run/takeback"]);
    // An image keeps its container's variables, in places that `commit` cannot change.
    run.args(proxy_names().map(|name| format!("--env={name}=")));
    run.arg(cli::mount(&std::env::current_exe()?, "/run/takeback".as_ref(), false));
    let mut index = PackageIndex::of_host();
    if let Some(certificates) = index.certificates() {
        run.arg(cli::mount(&certificates, "/run/certificates.pem".as_ref(), false));
        index.set_certificates("/run/certificates.pem");
    }
    let files = packages.iter().map(Path::new).filter(|path| path.is_absolute());
    for path in files.chain(index.folders().iter().map(|path| &**path)) {
        run.arg(cli::mount(path, path, false));
    }
    run.args([&base_id, prepare::COMMAND]);

    variables.insert("PIP_NO_CACHE_DIR".to_owned(), "1".to_owned());
    let recipe = serde_json::to_string(&Recipe { packages, index, variables })?;
    let (input, mut feed) = std::io::pipe()?;
    run.stdin(input);
    // The thread's result keeps the pipe open until the end of this function.
    let _feeding = std::thread::spawn(move || writeln!(feed, "{recipe}").map(|()| feed));
    command::run_reporting(run, report).with_context(|| {
        format!(
            "cannot make an image from '{base}', which needs CPython 3.10 or later and a glibc \
             no older than this machine's"
        )
    })?;

    let changes = [
        format!("ENTRYPOINT [\"{PROGRAM}\"]"),
        "CMD [\"--help\"]".to_owned(),
        format!("ENV HOME={HOME}"),
        format!("LABEL {}={}", LAYOUT.0, LAYOUT.1),
        format!("USER {STAND_IN}:{STAND_IN}"),
        format!("WORKDIR {GUEST_WORKSPACE}"),
    ];
    let mut commit = vec!["commit"];
    commit.extend(changes.iter().flat_map(|change| ["--change", change]));
    commit.extend([&container.name, tag]);
    cli::output(&commit).with_context(|| format!("cannot save the image '{tag}'"))?;
    Ok(())
}

/// Removes the images that servers made for themselves, unless they are running.
pub(super) fn remove_derived() -> anyhow::Result<Vec<String>> {
    let tags = cli::output(&["images", "--format", "{{.Repository}}:{{.Tag}}", DERIVED])?;
    Ok(tags.lines().filter(|tag| cli::output(&["rmi", tag]).is_ok()).map(str::to_owned).collect())
}

impl Image {
    /// The image `tag` if it can run as it is, or else one derived from it.
    pub(super) fn ready(tag: &str, packages: &[String], report: &Report) -> anyhow::Result<Self> {
        let image = Self::obtain(tag, report)?;
        let layout = image.config.labels.as_ref().and_then(|labels| labels.get(LAYOUT.0));
        if packages.is_empty() && layout.is_some_and(|layout| layout == LAYOUT.1) {
            return Ok(image);
        }
        let derived = format!("{DERIVED}:{}", digest(&(LAYOUT, &image.id, packages)));
        if let Some(image) = Self::inspect(&derived)? {
            return Ok(image);
        }
        report(&format!("Making an image from '{tag}'"));
        build_image(&derived, tag, packages, report)?;
        Self::inspect(&derived)?.context("the new image has gone")
    }

    /// The variables that the image sets, such as the paths of its libraries.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = self.config.variables();
        variables.retain(|name, _| !proxy_names().any(|proxy| proxy == *name));
        variables
    }

    fn obtain(tag: &str, report: &Report) -> anyhow::Result<Self> {
        if let Some(image) = Self::inspect(tag)? {
            return Ok(image);
        }
        // Whoever owns this name in a registry, it is not us.
        if tag.split(':').next() == Some(DEFAULT_TAG) {
            bail!("there is no image '{tag}' yet; run `takeback build`");
        }
        command::run_reporting(cli::docker(&["pull", tag]), report).with_context(|| {
            format!("there is no image '{tag}' here, and it cannot be pulled; see `takeback build`")
        })?;
        Self::inspect(tag)?.context("the pulled image has gone")
    }

    fn inspect(tag: &str) -> anyhow::Result<Option<Self>> {
        check_name(tag)?;
        match cli::output(&["image", "inspect", "--format", "{{json .}}", tag]) {
            Ok(description) => Ok(Some(serde_json::from_str(&description)?)),
            // Each engine has its own words for a missing image. If it answers at all, that is it.
            Err(_) => cli::output(&["images", "--quiet"])
                .map(|_| None)
                .with_context(|| format!("cannot ask Docker for the image '{tag}'")),
        }
    }
}

impl Config {
    fn variables(&self) -> BTreeMap<String, String> {
        let pairs = self.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        let set = pairs.filter(|(_, value)| !value.is_empty());
        set.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }
}

/// The installer's proxies: the host's, or else those that the engine gives a container.
fn proxies(data: &DataFolder, base: &str) -> anyhow::Result<BTreeMap<String, String>> {
    let container = Container::reserve(data, "proxies")?;
    cli::output(&["create", "--name", &container.name, "--network=none", base, "true"])?;
    let described =
        cli::output(&["container", "inspect", "--format", "{{json .Config}}", &container.name])?;
    let mut given = serde_json::from_str::<Config>(&described)?.variables();
    let find = |name: String| {
        let own = [&name, &name.to_lowercase(), &name.to_uppercase()].map(std::env::var);
        let value = own.into_iter().flatten().next().or_else(|| given.remove(&name))?;
        Some((name, value))
    };
    Ok(proxy_names().filter_map(find).collect())
}

fn proxy_names() -> impl Iterator<Item = String> {
    PROXY_VARIABLES.into_iter().flat_map(|name| [name.to_owned(), name.to_uppercase()])
}

fn check_name(tag: &str) -> anyhow::Result<()> {
    let allowed =
        |character: char| character.is_ascii_alphanumeric() || "_.-:/@".contains(character);
    ensure!(
        tag.starts_with(|first: char| first.is_ascii_alphanumeric()) && tag.chars().all(allowed),
        "'{tag}' is not an image name, such as 'takeback:v1'"
    );
    Ok(())
}
