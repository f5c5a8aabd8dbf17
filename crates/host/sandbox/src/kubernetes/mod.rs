//! `--sandbox kubernetes`: a pod for each sandbox.
//!
//! The supervisor is the pod's first process and waits for servers. Each server reaches it by
//! running `takeback attach` in the pod, so the pod needs no network at all. The pod is the only
//! record of a session, which is why servers can come and go.

mod api;
mod config;
mod connection;
mod pod;
mod specification;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::future::BoxFuture;
use hyper::StatusCode;
use jiff::Timestamp;
use takeback_wire::attach;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::TaskTracker;

use self::api::Api;
use self::connection::Connection;
use self::pod::{Pod, START_TIMEOUT, State};
pub use self::specification::PodSettings;
use crate::guest::Places;
use crate::{
    Address, Backend, GUEST_WORKSPACE, HardLimits, LaunchRequest, Launched, PackageIndex, Report,
    Residence, Resident, Settings,
};

/// How long a pod that is said to be running may fail to answer.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(30);

/// One namespace of a cluster.
#[derive(Clone)]
pub struct Cluster {
    api: Arc<Api>,
    credentials: Vec<PathBuf>,
}

/// Starts sandboxes as pods.
pub struct Kubernetes {
    cluster: Cluster,
    settings: Settings,
    pod_settings: PodSettings,
    index: PackageIndex,
    removals: TaskTracker,
    sweeping: Arc<Semaphore>,
}

impl Cluster {
    /// Quick: reads the kubeconfig or the service account, and asks the cluster nothing.
    pub fn find(namespace: Option<&str>) -> anyhow::Result<Self> {
        let (mut config, files) = config::find()?;
        if let Some(namespace) = namespace {
            namespace.clone_into(&mut config.default_namespace);
        }
        let credentials = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
        Ok(Self { api: Arc::new(Api::new(config)), credentials })
    }

    /// Files that no tool may read.
    pub fn credentials(&self) -> &[PathBuf] {
        &self.credentials
    }

    /// Removes the pods that have ended or never started, and returns their names.
    pub async fn clean_up(&self) -> anyhow::Result<Vec<String>> {
        let mut pods = self.api.list(specification::ALL_SANDBOXES).await?;
        pods.retain(|pod| pod.is_left_over(Timestamp::now()));
        for pod in &pods {
            self.api.delete(pod.name(), Some(pod.uid())).await?;
        }
        Ok(pods.iter().map(|pod| pod.name().to_owned()).collect())
    }
}

impl Kubernetes {
    pub fn new(cluster: Cluster, settings: Settings, pod_settings: PodSettings) -> Self {
        let (removals, sweeping) = (TaskTracker::new(), Arc::new(Semaphore::new(1)));
        Self { cluster, settings, pod_settings, index: PackageIndex::of_host(), removals, sweeping }
    }

    /// Without an `idle` time, the pod goes with the connection.
    async fn open(
        &self,
        address: &Address,
        idle: Option<Duration>,
        limits: HardLimits,
        report: &Report,
    ) -> anyhow::Result<Resident> {
        let api = &self.cluster.api;
        let name = specification::name(address);
        let removal = idle.is_none().then(|| Removal(api.clone(), name, self.removals.clone()));
        let (pod, is_new) = self.find_or_create(address, idle, limits).await?;
        let failed = || format!("the pod {}/{} failed", api.namespace(), pod.name());
        let connection = match self.connect(pod.clone(), report).await {
            Ok(Ok(connection)) => connection,
            Err(error) if !is_new => return Err(error.context(failed())),
            Err(error) | Ok(Err(error)) => {
                let _ = api.delete(pod.name(), Some(pod.uid())).await;
                return Err(error.context(failed()));
            }
        };

        let Connection { reader, writer, variables: mut environment, relay } = connection;
        let mut places = Places::standard(false);
        places.certificates = self.index.certificates().map(|_| attach::CERTIFICATES.into());
        places.programs.extend(environment.get("PATH").into_iter().flat_map(std::env::split_paths));
        let mut guest = places.guest(GUEST_WORKSPACE.as_ref(), &self.settings);
        environment.append(&mut guest.environment);
        guest.environment = environment;
        let launched = Launched {
            reader: Box::new(reader),
            writer: Box::new(writer),
            guest,
            host_workspace: None,
            environment: None,
            guard: Box::new((relay, removal)),
        };
        Ok(Resident { id: pod.uid().to_owned(), launched })
    }

    /// Also returns whether it was created.
    async fn find_or_create(
        &self,
        address: &Address,
        idle: Option<Duration>,
        limits: HardLimits,
    ) -> anyhow::Result<(Pod, bool)> {
        let api = &self.cluster.api;
        let name = specification::name(address);
        let key = uuid::Uuid::new_v4().simple().to_string();
        let wanted = specification::pod(address, &key, idle, limits, &self.pod_settings);
        for attempt in 0..10 {
            match api.get(&name).await? {
                Some(pod) if pod.is_over() => api.delete(&name, Some(pod.uid())).await?,
                Some(pod) => return Ok((pod, false)),
                None => {}
            }
            if let Some(pod) = api.create(&wanted).await? {
                self.sweep();
                return Ok((pod, true));
            }
            sleep(Duration::from_millis(100) * attempt).await;
        }
        bail!("the ended pod {name} is still being deleted; look at its finalizers")
    }

    /// The inner error says that the pod is over, and the outer one that it cannot be reached.
    async fn connect(
        &self,
        mut pod: Pod,
        report: &Report,
    ) -> anyhow::Result<anyhow::Result<Connection>> {
        let api = &self.cluster.api;
        let start_by = Instant::now() + START_TIMEOUT;
        let mut attach_by = None;
        loop {
            let next = match pod.state() {
                State::Over(reason) => return Ok(Err(anyhow!(reason))),
                State::Starting(reason) => {
                    report(&format!("Waiting for the pod ({reason})"));
                    let Ok(next) = timeout_at(start_by, api.next_state(&pod)).await else {
                        return Ok(Err(anyhow!("it did not start in ten minutes ({reason})")));
                    };
                    next?
                }
                State::Running => {
                    let limit = *attach_by.get_or_insert(Instant::now() + ATTACH_TIMEOUT);
                    let opening = Connection::open(api, &pod, self.certificates());
                    match timeout(ATTACH_TIMEOUT, opening).await.context("it does not answer")? {
                        Ok(connection) => return Ok(Ok(connection)),
                        Err(error) if is_forbidden(&error) || Instant::now() > limit => {
                            return Err(error);
                        }
                        // The report lags behind a container that has just started or ended.
                        Err(_) => sleep(Duration::from_millis(250)).await,
                    }
                    api.get(pod.name()).await?.filter(|next| next.uid() == pod.uid())
                }
            };
            let Some(next) = next else { return Ok(Err(anyhow!("it was deleted"))) };
            pod = next;
        }
    }

    fn certificates(&self) -> Option<String> {
        std::fs::read_to_string(self.index.certificates()?).ok()
    }

    /// Kubernetes keeps the record of a pod that has ended itself. At most once a minute.
    fn sweep(&self) {
        let Ok(turn) = self.sweeping.clone().try_acquire_owned() else { return };
        let cluster = self.cluster.clone();
        tokio::spawn(async move {
            if let Err(error) = cluster.clean_up().await {
                tracing::warn!("cannot remove the pods that have ended: {error:#}");
            }
            sleep(Duration::from_secs(60)).await;
            drop(turn);
        });
    }
}

impl Backend for Kubernetes {
    fn launch(&self, request: LaunchRequest) -> BoxFuture<'_, anyhow::Result<Launched>> {
        Box::pin(async move {
            let address = Address { owner: String::new(), handle: request.id };
            Ok(self.open(&address, None, request.limits, &request.report).await?.launched)
        })
    }

    fn residence(&self) -> Option<&dyn Residence> {
        Some(self)
    }

    fn finish(&self) -> BoxFuture<'_, ()> {
        self.removals.close();
        Box::pin(async { drop(timeout(Duration::from_secs(2), self.removals.wait()).await) })
    }
}

impl Residence for Kubernetes {
    fn join_or_start<'a>(
        &'a self,
        address: &'a Address,
        idle: Duration,
        limits: HardLimits,
        report: &'a Report,
    ) -> BoxFuture<'a, anyhow::Result<Resident>> {
        Box::pin(self.open(address, Some(idle), limits, report))
    }

    fn probe<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, anyhow::Result<Option<String>>> {
        Box::pin(async move {
            let name = specification::name(address);
            let Some(pod) = self.cluster.api.get(&name).await? else { return Ok(None) };
            let (id, quietly): (_, Report) = (pod.uid().to_owned(), Arc::new(|_| ()));
            Ok(self.connect(pod, &quietly).await?.is_ok().then_some(id))
        })
    }

    fn remove<'a>(
        &'a self,
        address: &'a Address,
        id: Option<&'a str>,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move { self.cluster.api.delete(&specification::name(address), id).await })
    }

    fn list<'a>(&'a self, owner: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<(String, String)>>> {
        Box::pin(async move {
            let pods = self.cluster.api.list(&specification::owned_by(owner)).await?;
            let entry =
                |pod: &Pod| (pod.annotation(specification::HANDLE).into(), pod.uid().into());
            Ok(pods.iter().filter(|pod| !pod.is_over()).map(entry).collect())
        })
    }
}

/// Deletes the pod of this name when dropped.
struct Removal(Arc<Api>, String, TaskTracker);

impl Drop for Removal {
    fn drop(&mut self) {
        // Without a runtime the pod still ends itself, and the next sweep takes its record.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (api, name) = (self.0.clone(), self.1.clone());
        self.2.spawn_on(async move { api.delete(&name, None).await }, &runtime);
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    let is_denied = |status| [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status);
    api::status_of(error).is_some_and(is_denied)
}
