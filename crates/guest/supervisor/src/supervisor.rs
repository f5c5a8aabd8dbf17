//! Reads the hosts' requests, and hands each to what carries it out.

use std::cell::RefCell;
use std::io;
use std::net::TcpListener;
use std::rc::Rc;

use takeback_wire::stdio::{Reader, Writer};
use takeback_wire::{Channel, Hello, Link, Refusal, Request, Settings, Side, VERSION};
use tokio::sync::OnceCell;
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use crate::activity::Activity;
use crate::context::Context;
use crate::job::Control;
use crate::network::Relay;
use crate::processes::Processes;
use crate::sandbox::Sandbox;
use crate::saved::Saver;
use crate::uplink::Uplink;
use crate::{detached, trace, transfer};

pub(crate) struct Supervisor {
    pub activity: Activity,
    processes: Rc<Processes>,
    uplink: Rc<Uplink>,
    proxy: RefCell<Option<TcpListener>>,
    sandbox: OnceCell<Result<Rc<Sandbox>, Refusal>>,
    saver: Saver,
}

impl Supervisor {
    pub(crate) fn new(proxy: Option<TcpListener>) -> io::Result<Self> {
        Ok(Self {
            activity: Activity::default(),
            processes: Processes::start()?,
            uplink: Rc::default(),
            proxy: proxy.into(),
            sandbox: OnceCell::new(),
            saver: Saver::default(),
        })
    }

    /// Serves one connection from a host, until it closes.
    pub(crate) async fn serve(self: &Rc<Self>, reader: Reader, writer: Writer) {
        let (link, mut streams) = Link::start(reader, writer, Side::Guest);
        while let Some(stream) = streams.recv().await {
            self.uplink.prefer(&link);
            self.spawn(self.clone().answer(link.clone(), Channel::new(stream)));
        }
        if let Some(Ok(sandbox)) = self.sandbox.get() {
            sandbox.cancel_jobs_of(&link);
        }
    }

    pub(crate) async fn shut_down(&self) {
        self.processes.end_all();
        if let Some(Ok(sandbox)) = self.sandbox.get() {
            sandbox.context.files.close().await;
        }
    }

    async fn answer(self: Rc<Self>, link: Link, mut channel: Channel) {
        let Ok((request, _)) = channel.receiver.receive().await else { return };
        let sandbox = match &request {
            Request::Hello(_) => {
                return drop(channel.sender.send(&Hello { version: VERSION }, &[]).await);
            }
            Request::Heartbeat => return channel.sender.answer(Ok(())).await,
            Request::Boot(settings) => {
                self.sandbox.get_or_init(|| self.boot(settings, &link)).await.clone()
            }
            _ => self.sandbox.get().cloned().unwrap_or(Err(Refusal::NotBooted)),
        };
        let sandbox = match sandbox {
            Ok(sandbox) => sandbox,
            Err(refusal) => return channel.sender.answer(Err::<(), _>(refusal)).await,
        };
        let context = &sandbox.context;
        match request {
            Request::Boot(_) => {
                let started = sandbox.started.borrow().clone();
                channel.sender.answer(Ok(started)).await;
            }
            Request::SaveSession { workspace } => {
                self.saver.save(&sandbox, workspace, channel).await;
            }
            Request::StopCells { patience } => {
                channel.sender.answer(Ok(sandbox.stop_cells(patience).await)).await;
            }
            Request::ResumeSession(resume) => self.saver.resume(&sandbox, resume, channel).await,
            Request::Close { branch } => channel.sender.answer(sandbox.close(branch)).await,
            Request::Branches => channel.sender.answer(Ok(sandbox.branches())).await,
            Request::Detach { job, origin } => {
                channel.sender.answer(detached::detach(&sandbox, job, origin).await).await;
            }
            Request::Read { job } => channel.sender.answer(detached::read(&sandbox, job)).await,
            Request::Collect { job } => {
                channel.sender.answer(detached::collect(&sandbox, job)).await;
            }
            Request::LastCell { branch } => {
                channel.sender.answer(Ok(detached::last_cell(&sandbox, branch))).await;
            }
            Request::Tree => channel.sender.answer(Ok(context.tree.nodes())).await,
            Request::Upload { path, overwrite } => {
                let uploaded = transfer::upload(context, &path, overwrite, &mut channel).await;
                channel.sender.answer(uploaded).await;
            }
            Request::Download { path, offset, length } => {
                transfer::download(&context.workspace, &path, offset, length, channel).await;
            }
            Request::SaveOutput(omitted) => {
                crate::output::save(&context.settings.workspace, omitted, channel).await;
            }
            Request::List { path, limit } => transfer::list(context, path, limit, channel).await,
            Request::Remove { path } => transfer::remove(context, path, channel).await,
            Request::Exempt { path } => {
                context.files.exempt(context.workspace.relative(&path)).await;
                channel.sender.answer(Ok(())).await;
            }
            about_a_job => {
                self.serve_job(&sandbox, about_a_job, &link, channel).await;
                sandbox.jobs.trim();
            }
        }
    }

    /// Acts on the requests about a job until the channel closes, which ends only the watching.
    async fn serve_job(
        self: &Rc<Self>,
        sandbox: &Rc<Sandbox>,
        mut request: Request,
        link: &Link,
        Channel { sender, mut receiver }: Channel,
    ) {
        let find = |id| sandbox.jobs.find(|job| job.id == id);
        // A job that is held here is not trimmed, so a late `Cancel` still finds it.
        let (mut sender, mut held, mut _watch) = (Some(sender), None, None);
        loop {
            match request {
                // A host that is not sure that its request arrived may send it again.
                Request::Start { job, .. } if find(job).is_some() => {}
                Request::Start { job, branch, operation } => {
                    let job = sandbox.jobs.add(job, branch, link.clone());
                    held = Some(job.clone());
                    self.spawn(sandbox.clone().run(job, operation));
                }
                Request::Watch { job, cursor } => {
                    let (Some(mut sender), job) = (sender.take(), find(job)) else { return };
                    held.clone_from(&job);
                    _watch = Some(AbortOnDropHandle::new(spawn_local(async move {
                        match job {
                            Some(job) => drop(job.log.send(cursor, &mut sender).await),
                            None => sender.answer(Err::<(), _>(Refusal::UnknownJob)).await,
                        }
                    })));
                }
                Request::Interrupt { job } => {
                    find(job).inspect(|job| job.control(Control::Interrupt));
                }
                Request::SetDeadline { job, timeout } => {
                    find(job).inspect(|job| job.control(Control::SetDeadline(timeout)));
                }
                Request::Cancel { job } => find(job).iter().for_each(|job| sandbox.cancel(job)),
                _ => return,
            }
            let Ok((next, _)) = receiver.receive().await else { break };
            request = next;
        }
        // A host that closes the channel, and not the whole link, has had what was sent on it.
        if let Some(job) = held.filter(|job| job.log.is_answered() && !link.is_closed()) {
            job.if_unread.take();
        }
    }

    async fn boot(&self, settings: &Settings, host: &Link) -> Result<Rc<Sandbox>, Refusal> {
        let mut settings = settings.clone();
        let (uplink, processes) = (self.uplink.clone(), self.processes.clone());
        trace::start(uplink.clone(), settings.debug);
        if settings.proxy {
            let relay = Relay { uplink: uplink.clone(), processes: processes.clone() };
            let variables = relay.listen(self.proxy.take(), &settings).await;
            let failed = |error: io::Error| Refusal::ProxyNotStarted { error: error.to_string() };
            settings.environment.extend(variables.map_err(failed)?);
        }
        Sandbox::start(Context::new(settings, processes, uplink, host.clone()).await?).await
    }

    fn spawn(self: &Rc<Self>, work: impl Future<Output = ()> + 'static) {
        let supervisor = self.clone();
        spawn_local(async move { supervisor.activity.during(work).await });
    }
}
