//! Which destinations a sandbox may reach. Nothing here touches the network.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use hyper_util::client::proxy::matcher::Matcher;

use super::address::{Allowed, Host, Reach, Target};

/// The value of `--network`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The package index, and what is listed.
    #[default]
    List,
    /// Nothing at all.
    None,
    /// Every public address, besides what `List` allows.
    Open,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "list" => Ok(Self::List),
            "none" => Ok(Self::None),
            "open" => Ok(Self::Open),
            _ => Err("use list, none or open"),
        }
    }
}

/// The allow-list.
pub struct Rules {
    mode: Mode,
    allowed: Vec<Allowed>,
    index: Vec<Allowed>,
    /// The proxies that the host itself must use.
    pub(super) upstream: Matcher,
}

impl Rules {
    /// `index` holds the package index's hosts. Unlike other names they may resolve to private
    /// and loopback addresses, as mirrors do. The host's `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY`
    /// and `NO_PROXY` are read here.
    pub fn new(mode: Mode, allowed: Vec<Allowed>, index: Vec<Allowed>) -> Self {
        Self { mode, allowed, index, upstream: Matcher::from_env() }
    }

    /// Judges a destination before any lookup, since a DNS query carries data out too.
    pub(super) fn check_target(&self, target: &Target) -> Result<(), Refusal> {
        let refuse = |cause| Err(Refusal { target: target.clone(), cause });
        let port = target.port;
        match &target.host {
            _ if self.mode == Mode::None => refuse(Cause::NoNetwork),
            Host::Address(address) => self.check_address(target, *address),
            // This name needs no lookup, and its addresses must be listed in any case.
            Host::Name(name) if name == "localhost" => Ok(()),
            Host::Name(_) if self.mode == Mode::Open => Ok(()),
            Host::Name(name) if self.entries().any(|entry| entry.covers_name(name, port)) => Ok(()),
            Host::Name(_) => refuse(Cause::NotListed),
        }
    }

    /// Judges one address of a destination. A name must have passed [`Self::check_target`].
    pub(super) fn check_address(&self, target: &Target, address: IpAddr) -> Result<(), Refusal> {
        let (address, port) = (address.to_canonical(), target.port);
        if self.entries().any(|entry| entry.covers_address(address, port)) {
            return Ok(());
        }
        let is_index = |name| self.index.iter().any(|entry| entry.covers_name(name, port));
        let cause = match (&target.host, Reach::of(address)) {
            (Host::Name(_), Reach::Public) => return Ok(()),
            (Host::Name(name), Reach::Private | Reach::Loopback) if is_index(name) => return Ok(()),
            (Host::Name(_), _) => Cause::ResolvesInward(address),
            (Host::Address(_), Reach::Public) if self.mode == Mode::Open => return Ok(()),
            (Host::Address(_), _) => Cause::NotListed,
        };
        Err(Refusal { target: target.clone(), cause })
    }

    fn entries(&self) -> impl Iterator<Item = &Allowed> {
        self.allowed.iter().chain(&self.index)
    }
}

/// A refused connection. It prints as one line, which names the flag that would allow it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    target: Target,
    cause: Cause,
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = &self.target;
        write!(formatter, "Network refused: {target} ")?;
        let entry = match self.cause {
            Cause::NoNetwork => {
                return write!(
                    formatter,
                    "is out of reach under --network none. \
                     To allow it, start takeback with --allowed-domain {target} instead."
                );
            }
            Cause::NotListed => {
                // The sandbox has a loopback of its own, which needs no leave.
                if matches!(target.host, Host::Address(address) if address.is_loopback()) {
                    write!(formatter, "on the host ")?;
                }
                write!(formatter, "is not on the allow-list.")?;
                target.clone()
            }
            Cause::ResolvesInward(address) => {
                let reach = Reach::of(address).word();
                write!(formatter, "resolves to the {reach} address {address}.")?;
                Target { host: address.into(), port: target.port }
            }
        };
        write!(formatter, " To allow it, start takeback with --allowed-domain {entry}")
    }
}

impl std::error::Error for Refusal {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    NoNetwork,
    NotListed,
    ResolvesInward(IpAddr),
}
