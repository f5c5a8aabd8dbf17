//! `takeback serve`: MCP over streamable HTTP for many callers, with files, health and metrics.

mod body;
mod connections;
mod endpoint;
mod files;
mod folders;
mod keep_alive;
mod metrics;
mod options;
mod origin;
mod refusal;
mod routes;
mod site;
mod tokens;
mod transfer;

use std::convert::Infallible;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use takeback_session::Pool;
use takeback_shared::lock;
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::options::ServeOptions;
use self::site::Site;
use self::tokens::TokenFile;
use crate::app::{App, Surroundings};
use crate::options::SandboxKind;
use crate::signals::StopSignals;

const TICK: Duration = Duration::from_millis(500);
/// How long a stop waits for last replies to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) fn run(options: ServeOptions) -> anyhow::Result<()> {
    allow_many_descriptors();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(serve(options));
    runtime.shutdown_timeout(Duration::from_secs(5));
    result
}

async fn serve(ServeOptions { http, shared }: ServeOptions) -> anyhow::Result<()> {
    let has_grants = http.token_file.is_some();
    let address = resolve(&http.listen)?;
    ensure!(
        has_grants || address.ip().to_canonical().is_loopback(),
        "--listen {} lets other machines run code here, so it needs --token-file FILE, with one `name:token` a line",
        http.listen
    );
    let token_file = TokenFile::open(http.token_file.as_deref())?;
    // The default one lies in the data folder, all of which is hidden.
    let named = has_grants.then(|| token_file.path.clone());
    let app = App::new(shared, Surroundings { token_file: named, ..Surroundings::default() })?;
    if has_grants {
        check_that_grants_are_apart(&app)?;
    } else {
        tracing::info!("Clients must send the bearer token in {}", token_file.path.display());
    }
    http.keep_workspaces.map(crate::cleanup::keep_workspaces_for).transpose()?;
    // A running sandbox cannot be given a grant's own folder, nor a pod a session's name.
    let is_specific = app.keeps_sessions() || (has_grants && app.workspace.is_some());
    let warm = if is_specific { 0 } else { http.pool };

    let mut signals = StopSignals::new()?;
    let listener = listen(address).with_context(|| format!("cannot listen on {address}"))?;
    let address = listener.local_addr()?;
    let site = Arc::new(Site {
        app: app.clone(),
        port: address.port(),
        pool: Pool::new(app.backend.clone(), Some(http.max_total_sessions as usize)),
        options: http,
        token_file: Mutex::new(token_file),
        grants: Mutex::default(),
        metrics: Arc::default(),
        connections: TaskTracker::new(),
        work: TaskTracker::new(),
    });
    tracing::info!("Listening on http://{address}/mcp");

    let closing = CancellationToken::new();
    let router = routes::router(site.clone());
    let accepting =
        tokio::spawn(connections::accept(listener, site.clone(), router, closing.clone()));
    tokio::select! {
        () = signals.next() => {}
        never = site.pool.keep_warm(warm as usize, app.spec.clone()) => match never {},
        never = maintain(&site) => match never {},
    }
    finish_work(&site, signals).await;
    accepting.abort();
    closing.cancel();
    site.connections.close();
    let _ = timeout(FLUSH_TIMEOUT, site.connections.wait()).await;
    Ok(())
}

async fn maintain(site: &Site) -> Infallible {
    let limit = site.options.idle_timeout;
    loop {
        tokio::time::sleep(TICK).await;
        lock(&site.token_file).reload();
        for registry in site.registries().iter().filter(|_| !limit.is_zero()) {
            registry.expire_idle(Instant::now(), limit);
        }
    }
}

/// Refuses new requests, waits for running ones, and saves. Each further signal cuts one of the
/// two short.
async fn finish_work(site: &Site, mut signals: StopSignals) {
    let grace = site.options.stop_timeout;
    site.app.begin_stop();
    site.work.close();
    site.pool.close();
    tracing::info!("Stopping. Running calls: {}, which have {grace:?}.", site.work.len());
    tokio::select! {
        _ = timeout(grace, site.work.wait()) => {}
        () = signals.next() => {}
    }
    let registries = site.registries();
    tokio::select! {
        () = site.app.save_and_close(&registries) => {}
        () = signals.next() => registries.iter().for_each(|registry| registry.close_all()),
    }
    let _ = timeout(4 * FLUSH_TIMEOUT, site.work.wait()).await;
}

fn check_that_grants_are_apart(app: &App) -> anyhow::Result<()> {
    if app.options.sandbox == Some(SandboxKind::None) {
        tracing::warn!(
            "With --sandbox none, any grant's cells can read every token and workspace."
        );
    }
    let notebook = &app.options.notebook;
    ensure!(
        notebook.notebook.is_none() && notebook.jupyter_url.is_none(),
        "with --notebook or --jupyter-url all grants would share one notebook; use --toolsets notebook, which gives each its own"
    );
    let Some(workspace) = &app.workspace else { return Ok(()) };
    for folder in app.options.allowed_dirs.iter().filter_map(|folder| folder.canonicalize().ok()) {
        ensure!(
            !folder.starts_with(workspace) && !workspace.starts_with(&folder),
            "--allowed-dir {} overlaps --workspace, so one grant could reach another's files; choose separate folders",
            folder.display()
        );
    }
    Ok(())
}

/// A bare port is on loopback.
fn resolve(listen: &str) -> anyhow::Result<SocketAddr> {
    if let Ok(port) = listen.parse() {
        return Ok(SocketAddr::from(([127, 0, 0, 1], port)));
    }
    let addresses = listen.to_socket_addrs().into_iter().flatten();
    addresses.min_by_key(SocketAddr::is_ipv6).with_context(|| {
        format!("cannot use '{listen}' as --listen: expected an address such as 127.0.0.1:8000")
    })
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

/// The usual soft limit of 1024 is reached at about 200 sandboxes.
fn allow_many_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(65_536);
    if limit.current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}
