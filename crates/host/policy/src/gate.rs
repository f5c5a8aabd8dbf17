//! The whole decision on a call: rules, then counters, then approval, with a line in the log.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use takeback_shared::lock;

use crate::audit::{AuditLog, Decision};
use crate::paths::check_symlinks;
use crate::policy::microseconds;
use crate::store::Settled;
use crate::watch::{OnLoad, Watched};
use crate::{
    Answer, Approval, Call, Denial, LoadError, Outcome, Policy, Store, StoreError, Ticket,
};

pub type Clock = Arc<dyn Fn() -> SystemTime + Send + Sync>;

pub struct Settings<'a> {
    /// Without one, every call is allowed.
    pub policy: Option<&'a Path>,
    /// Without one, counters start empty and are forgotten.
    pub state_dir: Option<&'a Path>,
    /// Whether other policy files that use the same state share this one's counters and approvals.
    pub shares_state: bool,
    pub audit_log: Option<&'a Path>,
    pub audit_arguments: bool,
    /// Resolved folders that cells can write to.
    pub shared_folders: &'a [PathBuf],
    pub clock: Clock,
    pub on_load: OnLoad,
}

impl Default for Settings<'_> {
    fn default() -> Self {
        let clock = Arc::new(SystemTime::now);
        Self {
            policy: None,
            state_dir: None,
            shares_state: true,
            audit_log: None,
            audit_arguments: false,
            shared_folders: &[],
            clock,
            on_load: Box::new(|_| ()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Policy(#[from] LoadError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot open the audit log {0}: {1}")]
    AuditLog(PathBuf, io::Error),
    #[error("cannot protect {0}: {1}; give the path that it leads to")]
    Exposed(PathBuf, io::Error),
}

#[must_use]
pub enum Verdict {
    /// The call is charged. Finish the ticket when it ends.
    Allow(Ticket),
    Deny(Denial),
    /// Nothing is charged yet. Once a person has decided, admit the same call again.
    Ask(Approval),
}

pub struct Gate {
    enforced: Option<Enforced>,
    audit: Option<Arc<AuditLog>>,
    clock: Clock,
}

impl Gate {
    pub fn open(settings: Settings<'_>) -> Result<Self, OpenError> {
        for path in [settings.policy, settings.state_dir, settings.audit_log].into_iter().flatten()
        {
            let checked = check_symlinks(path, settings.shared_folders);
            checked.map_err(|error| OpenError::Exposed(path.into(), error))?;
        }
        let enforce = |path| -> Result<_, OpenError> {
            let policy = Mutex::new(Watched::load(path, settings.on_load)?);
            let mut store = settings.state_dir.map_or_else(Store::in_memory, Store::open)?;
            if !settings.shares_state {
                store.keep_apart(path)?;
            }
            let store = Mutex::new(store);
            Ok(Enforced { policy, store })
        };
        let audit = |path: &Path| {
            let log = AuditLog::open(path, settings.audit_arguments, settings.state_dir);
            log.map(Arc::new).map_err(|error| OpenError::AuditLog(path.into(), error))
        };
        Ok(Self {
            enforced: settings.policy.map(enforce).transpose()?,
            audit: settings.audit_log.map(audit).transpose()?,
            clock: settings.clock,
        })
    }

    /// The policy in force, read again first if its file has changed.
    pub fn policy(&self) -> Option<Arc<Policy>> {
        Some(lock(&self.enforced.as_ref()?.policy).current())
    }

    /// Decides a call. It blocks while another process holds the store, for ten seconds at most.
    pub fn admit(&self, call: &Call<'_>, answer: Option<&Answer>) -> Verdict {
        if let Some(Err(error)) = self.audit.as_ref().map(|log| log.check()) {
            let message = format!("the audit log cannot be written: {error}");
            tracing::error!(
                "refused a call to {:.200}: {message}",
                call.tool.escape_debug().to_string()
            );
            return Verdict::Deny(Denial::new("audit log", message));
        }
        match self.settle(call, answer) {
            Settled::Allowed { approved } => {
                Verdict::Allow(self.ticket(call, Decision::Allow, approved.as_deref()))
            }
            Settled::Denied(denial) => {
                self.record_refusal(call, &denial.rule);
                Verdict::Deny(denial)
            }
            Settled::Waiting(approval) => {
                self.ticket(call, Decision::Ask, Some(&approval.rule)).finish(Outcome::NotRun);
                Verdict::Ask(approval)
            }
        }
    }

    /// Logs a call that was turned away, as for one too malformed to judge.
    pub fn record_refusal(&self, call: &Call<'_>, rule: &str) {
        // Lines must not pile up in memory behind a log that cannot be written.
        if self.audit.as_ref().is_some_and(|log| log.check().is_ok()) {
            self.ticket(call, Decision::Deny, Some(rule)).finish(Outcome::NotRun);
        }
    }

    fn settle(&self, call: &Call<'_>, answer: Option<&Answer>) -> Settled {
        let Some(enforced) = &self.enforced else { return Settled::Allowed { approved: None } };
        let policy = lock(&enforced.policy).current();
        let plan = match policy.judge(call) {
            Ok(plan) => plan,
            Err(denial) => return Settled::Denied(denial),
        };
        if plan.rules.is_empty() && plan.charges.is_empty() {
            return Settled::Allowed { approved: None };
        }
        let clock = || microseconds((self.clock)());
        lock(&enforced.store).settle(&policy, &plan, call, answer, clock).unwrap_or_else(|error| {
            tracing::error!("{error}");
            Settled::Denied(Denial::new("state", error.to_string()))
        })
    }

    fn ticket(&self, call: &Call<'_>, decision: Decision, rule: Option<&str>) -> Ticket {
        Ticket::new(self.audit.as_ref(), call, (self.clock)(), decision, rule)
    }
}

struct Enforced {
    policy: Mutex<Watched>,
    store: Mutex<Store>,
}
