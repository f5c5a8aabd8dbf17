//! `--sandbox docker`: a container for each sandbox.
//!
//! The stream is the container's standard input and output. When it closes, for whatever reason,
//! the supervisor exits and Docker removes the container, so none outlives its server.

mod account;
mod cli;
mod dependencies;
mod image;
mod prepare;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use takeback_wire::SetAsideFolder;
use takeback_wire::plan::{self, Plan, Task, Walls};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::OnceCell;

use self::cli::Container;
pub use self::dependencies::read_dependencies;
use self::image::Image;
pub use self::image::{DEFAULT_BASE, DEFAULT_TAG, build_image};
pub use self::prepare::run_command;
use crate::guest::{self, Places};
use crate::protect::{self, Cover, Protection};
use crate::{
    Backend, Bind, DataFolder, GUEST_WORKSPACE, Guest, HardLimits, LaunchRequest, Launched,
    PackageIndex, Report, Settings, command, status,
};

/// Starts sandboxes with the Docker daemon on this machine.
pub struct Docker {
    settings: Settings,
    tag: String,
    data: DataFolder,
    index: PackageIndex,
    program: std::path::PathBuf,
    /// The image, and whether the engine is rootless.
    engine: OnceCell<(Image, bool)>,
}

impl Docker {
    /// Quick: Docker is first asked for anything at the first launch.
    pub fn new(settings: Settings, tag: Option<String>) -> anyhow::Result<Self> {
        ensure!(
            settings.python.is_none(),
            "--python names an interpreter on the host; with Docker, choose an image with \
             --container-tag"
        );
        Ok(Self {
            settings,
            tag: tag.unwrap_or_else(|| DEFAULT_TAG.to_owned()),
            data: DataFolder::open()?,
            index: PackageIndex::of_host(),
            program: guest::program()?,
            engine: OnceCell::new(),
        })
    }

    /// The daemon's version, if it answers. Blocks.
    pub fn version() -> anyhow::Result<String> {
        cli::output(&["version", "--format", "{{.Server.Version}}"])
    }

    /// Removes containers whose servers have gone, and images that were made for `--with`.
    /// Returns their names. Blocks.
    pub fn clean_up(data: &DataFolder) -> anyhow::Result<Vec<String>> {
        Ok([cli::remove_leftovers(data)?, image::remove_derived()?].concat())
    }

    async fn engine(&self, report: &Report) -> anyhow::Result<&(Image, bool)> {
        let find = || {
            let (tag, packages) = (self.tag.clone(), self.settings.packages.clone());
            let (data, report) = (self.data.clone(), report.clone());
            command::detached(move || {
                let image = Image::ready(&tag, &packages, &report)?;
                std::thread::spawn(move || (cli::remove_leftovers(&data), data.sweep()));
                Ok((image, account::is_rootless()?))
            })
        };
        self.engine.get_or_try_init(find).await
    }

    async fn start(&self, request: LaunchRequest) -> anyhow::Result<Launched> {
        let (image, is_rootless) = self.engine(&request.report).await?;
        let workspace = self.data.workspace(request.workspace.as_deref(), &request.id)?;
        let container = Container::reserve(&self.data, &request.id)?;
        let mut binds = self.binds(&workspace.path);
        let covers = protect::all_covers(
            &binds,
            &protect::paths(&self.settings, &self.data, &self.program),
        )?;
        let set_aside = workspace.set_aside.path().to_owned();
        binds.extend(protect::show_set_aside(&set_aside, &covers));
        let (user, group) = account::choose(&workspace.path, *is_rootless)?;
        if user == account::STAND_IN {
            for bind in binds.iter().filter(|bind| bind.writable) {
                account::admit_stand_in(&bind.host)?;
            }
        }

        let plan = Plan {
            walls: Walls::Container,
            program: guest::PROGRAM.into(),
            workspace: GUEST_WORKSPACE.into(),
        };
        let mut child = Command::from(cli::docker(&["run", "--name", &container.name]))
            .args(options(request.limits))
            .arg(format!("--user={user}:{group}"))
            // An image's own /root is closed to cells, who must pass through it to their copies.
            .args((user != 0 && set_aside.starts_with("/root")).then_some("--tmpfs=/root:mode=755"))
            .args(mounts(&binds, &covers, container.lease.path())?)
            .arg(format!("--env={}={}", plan::VARIABLE, serde_json::to_string(&Task::Start(plan))?))
            .args(["--entrypoint", guest::PROGRAM, &image.id, "enter-sandbox"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // A signal to the server's group must not stop this between creating and starting.
            .process_group(0)
            .spawn()
            .context(cli::MISSING)?;
        let writer = child.stdin.take().context("no pipe to Docker")?;
        let mut reader = BufReader::new(child.stdout.take().context("no pipe from Docker")?);
        let mut log = child.stderr.take().context("no pipe from Docker")?;
        if let Err(error) = status::ready(&mut reader).await {
            let mut complaint = Vec::new();
            drop(writer);
            log.read_to_end(&mut complaint).await?;
            let complaint = String::from_utf8_lossy(&complaint);
            anyhow::bail!("{}", format!("{error:#}\n{complaint}").trim_end());
        }
        tokio::spawn(async move { tokio::io::copy(&mut log, &mut tokio::io::stderr()).await });

        Ok(Launched {
            reader: Box::new(reader),
            writer: Box::new(writer),
            guest: Guest { set_aside: SetAsideFolder::Host(set_aside), ..self.guest(image) },
            host_workspace: Some(workspace.path.clone()),
            environment: None,
            guard: Box::new((container, child, workspace)),
        })
    }

    fn binds(&self, workspace: &Path) -> Vec<Bind> {
        // The image has a copy of takeback, but only this one is sure to match the server.
        let mut binds = vec![
            Bind::read_only(&self.program, guest::PROGRAM),
            Bind::writable(workspace, GUEST_WORKSPACE),
        ];
        binds.extend(
            self.index.certificates().map(|file| Bind::read_only(file, guest::CERTIFICATES)),
        );
        binds.extend(self.index.folders().iter().map(|folder| Bind::read_only(folder, folder)));
        binds.extend(self.settings.binds.iter().cloned());
        binds
    }

    fn guest(&self, image: &Image) -> Guest {
        let mut environment = image.variables();
        let mut places = Places::standard(self.index.certificates().is_some());
        places.programs.extend(environment.get("PATH").into_iter().flat_map(std::env::split_paths));
        let mut guest = places.guest(GUEST_WORKSPACE.as_ref(), &self.settings);
        environment.append(&mut guest.environment);
        Guest { environment, ..guest }
    }
}

impl Backend for Docker {
    fn launch(&self, request: LaunchRequest) -> BoxFuture<'_, anyhow::Result<Launched>> {
        Box::pin(self.start(request))
    }
}

fn options(HardLimits { processes, memory, shared_memory }: HardLimits) -> Vec<String> {
    let mut options = Vec::from(
        [
            "--interactive",
            "--rm",
            // The proxy is reached through the stream.
            "--network=none",
            "--cap-drop=ALL",
            "--security-opt=no-new-privileges",
            // Docker would otherwise keep a copy of the stream on disk.
            "--log-driver=none",
            "--no-healthcheck",
            "--hostname=takeback",
        ]
        .map(String::from),
    );
    options.extend([format!("--pids-limit={processes}"), format!("--shm-size={shared_memory}")]);
    options.extend([format!("--memory={memory}"), format!("--memory-swap={memory}")]);
    options
}

fn mounts(binds: &[Bind], covers: &[Cover], scratch: &Path) -> anyhow::Result<Vec<String>> {
    let (blank_file, blank_folder) = (scratch.join("blank-file"), scratch.join("blank-folder"));
    File::options().write(true).create_new(true).mode(0o000).open(&blank_file)?;
    DirBuilder::new().mode(0o000).create(&blank_folder)?;

    // A cover of a whole bind takes that bind's place.
    let uncovered =
        binds.iter().filter(|bind| covers.iter().all(|cover| cover.guest != bind.guest));
    let covers = covers.iter().map(|cover| match cover.protection {
        Protection::Pinned => cli::mount(&cover.host, &cover.guest, true),
        Protection::ReadOnly => cli::mount(&cover.host, &cover.guest, false),
        Protection::Hidden if cover.host.is_dir() => cli::mount(&blank_folder, &cover.guest, false),
        Protection::Hidden => cli::mount(&blank_file, &cover.guest, false),
    });
    Ok(uncovered
        .map(|bind| cli::mount(&bind.host, &bind.guest, bind.writable))
        .chain(covers)
        .collect())
}
