//! Which destinations a sandbox may reach. Nothing here touches the network.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use hyper_util::client::proxy::matcher::Matcher;

use super::address::{Allowed, Host, Scope, Target};

/// The value of `--network`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The package mirror, and what is listed.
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
    /// The proxies that the host itself must use.
    pub(super) upstream: Matcher,
}

impl Rules {
    /// The host's `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` are read here.
    pub fn new(mode: Mode, allowed: Vec<Allowed>) -> Self {
        Self { mode, allowed, upstream: Matcher::from_env() }
    }

    /// Judges a destination before any lookup, since a DNS query carries data out too.
    pub(super) fn check_target(&self, target: &Target) -> Result<(), Refusal> {
        let is_listed =
            |name| self.allowed.iter().any(|entry| entry.covers_name(name, target.port));
        match &target.host {
            _ if self.mode == Mode::None => Err(Refusal::NoNetwork(target.clone())),
            // `localhost` needs no lookup, and its addresses must be listed in any case.
            Host::Name(name)
                if self.mode == Mode::List && name != "localhost" && !is_listed(name) =>
            {
                Err(Refusal::NotListed(target.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Judges one address of a destination that has passed [`Self::check_target`]. `own` holds the
    /// addresses of the host's interfaces.
    pub(super) fn check_address(
        &self,
        target: &Target,
        address: IpAddr,
        own: &[IpAddr],
    ) -> Result<(), Refusal> {
        match (&target.host, Scope::of(address, own)) {
            _ if self.lists(address, target.port) => Ok(()),
            (Host::Name(_), Scope::Public) => Ok(()),
            (Host::Name(_), scope) => Err(Refusal::NotPublic(target.clone(), address, scope)),
            (Host::Address(_), Scope::Public) if self.mode == Mode::Open => Ok(()),
            (Host::Address(_), _) => Err(Refusal::NotListed(target.clone())),
        }
    }

    /// Whether cells may connect to it, if its addresses pass.
    pub(super) fn opens(&self, target: &Target) -> bool {
        self.check_target(target).is_ok()
            && match target.host {
                Host::Name(_) => true,
                Host::Address(address) => self.check_address(target, address, &[]).is_ok(),
            }
    }

    pub(super) fn check_mirror(&self) -> Result<(), Refusal> {
        if self.mode == Mode::None { Err(Refusal::NoIndex) } else { Ok(()) }
    }

    /// Judges an address that the mirror is to fetch from. `index` holds those of the index's own
    /// host, which the operator chose, and which may therefore be private.
    pub(super) fn check_download(
        &self,
        target: &Target,
        address: IpAddr,
        own: &[IpAddr],
        index: &[IpAddr],
    ) -> Result<(), Refusal> {
        match Scope::of(address, own) {
            Scope::Public => Ok(()),
            Scope::Own | Scope::Private | Scope::Loopback if index.contains(&address) => Ok(()),
            _ if self.lists(address, target.port) => Ok(()),
            scope => Err(Refusal::NotPublic(target.clone(), address, scope)),
        }
    }

    fn lists(&self, address: IpAddr, port: u16) -> bool {
        self.allowed.iter().any(|entry| entry.covers_address(address.to_canonical(), port))
    }
}

/// It prints as one line, which names the flag that would allow what was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    NoNetwork(Target),
    NotListed(Target),
    NotPublic(Target, IpAddr, Scope),
    NoIndex,
    /// The host has the index's password, and was not told to use it for cells.
    NeedsCredentials(Target),
    Unauthorized(Target),
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const TO_ALLOW: &str = "To allow it, start takeback with";
        let text = match self {
            Self::NoNetwork(target) => format!(
                "{target} is out of reach under --network none. \
                 {TO_ALLOW} --allowed-domain {target} instead."
            ),
            Self::NotListed(target) => {
                // The sandbox has a loopback of its own, which needs no entry.
                let place = match target.host {
                    Host::Address(address) if address.is_loopback() => " on the host",
                    _ => "",
                };
                format!(
                    "{target}{place} is not on the allow-list. {TO_ALLOW} --allowed-domain {target}"
                )
            }
            Self::NotPublic(target, address, scope) => format!(
                "{target} resolves to the {} address {address}. {TO_ALLOW} --allowed-domain {}",
                scope.word(),
                Target { host: (*address).into(), port: target.port }
            ),
            Self::NoIndex => "the package index is out of reach under --network none. \
                              To have a package, start takeback with --with PACKAGE"
                .to_owned(),
            Self::NeedsCredentials(target) => format!(
                "the package index at {target} needs its password. {TO_ALLOW} --index-credentials"
            ),
            Self::Unauthorized(target) => format!(
                "the package index at {target} denies access. \
                 Check the user and password in its address, in pip's settings on the host."
            ),
        };
        write!(formatter, "Network refused: {text}")
    }
}

impl std::error::Error for Refusal {}
