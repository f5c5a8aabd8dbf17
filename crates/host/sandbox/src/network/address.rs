//! Destinations, entries of the allow-list, and the kinds of address.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;

/// One `--allowed-domain` value: a name, `*.name`, address or range, with an optional port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowed {
    pattern: Pattern,
    port: Option<u16>,
}

/// Why a text is not an entry of the allow-list.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0}; write a domain, *.domain, address or CIDR range with an optional port, \
     such as example.com, *.example.com:443, 10.0.0.0/8 or [fd00::1]:5432"
)]
pub struct InvalidEntry(&'static str);

impl FromStr for Allowed {
    type Err = InvalidEntry;

    fn from_str(text: &str) -> Result<Self, InvalidEntry> {
        let text = text.trim();
        if text.contains("://") {
            return Err(InvalidEntry("this is a URL, and only its host can be allowed"));
        }
        if text == "*" {
            return Err(InvalidEntry("to allow every domain, use --network open"));
        }
        let (host, port) = split_port(text)?;
        let pattern = if host.contains('/') {
            let range: IpNet = host.parse().map_err(|_| InvalidEntry("this is no CIDR range"))?;
            Pattern::Range(range.trunc())
        } else {
            let parent = host.strip_prefix("*.");
            match (Host::parse(parent.unwrap_or(host)), parent) {
                (Some(Host::Name(name)), None) => Pattern::Name(name),
                (Some(Host::Name(name)), Some(_)) => Pattern::Suffix(format!(".{name}")),
                (Some(Host::Address(address)), None) => Pattern::Range(address.into()),
                _ => return Err(InvalidEntry("this is no host name or address")),
            }
        };
        Ok(Self { pattern, port })
    }
}

impl Allowed {
    pub(super) fn covers_name(&self, name: &str, port: u16) -> bool {
        self.covers_port(port)
            && match &self.pattern {
                Pattern::Name(allowed) => name == allowed,
                Pattern::Suffix(suffix) => name.ends_with(suffix),
                Pattern::Range(_) => false,
            }
    }

    pub(super) fn covers_address(&self, address: IpAddr, port: u16) -> bool {
        self.covers_port(port)
            && matches!(self.pattern, Pattern::Range(range) if range.contains(&address))
    }

    fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|allowed| allowed == port)
    }
}

/// Where a client asks to go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    /// None unless it is an HTTP or HTTPS address.
    pub(super) fn of(url: &url::Url) -> Option<Self> {
        let port = url.port_or_known_default().filter(|_| url.scheme().starts_with("http"))?;
        Some(Self { host: Host::parse(url.host_str()?)?, port })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(IpAddr::V4(address)) => write!(formatter, "{address}:{}", self.port),
            Host::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]:{}", self.port),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Host {
    /// Lower-case ASCII, without a final dot.
    Name(String),
    /// Never an IPv4 address in IPv6 form.
    Address(IpAddr),
}

impl Host {
    /// Reads a host as a browser would, so `0x7f.1` and `2130706433` are addresses, not names.
    pub(super) fn parse(text: &str) -> Option<Self> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Some(address.into());
        }
        match url::Host::parse(text).ok()? {
            url::Host::Ipv4(address) => Some(IpAddr::from(address).into()),
            url::Host::Ipv6(address) => Some(IpAddr::from(address).into()),
            url::Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                (name.len() <= 253 && name.split('.').all(is_label))
                    .then(|| Self::Name(name.to_owned()))
            }
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self::Address(address.to_canonical())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Public,
    /// Public, but of this machine, whose services may trust or be open to it alone.
    Own,
    Private,
    Loopback,
    /// Includes the clouds' metadata services, even those that lie in a private range.
    LinkLocal,
}

impl Scope {
    /// `own` holds the addresses of the host's interfaces.
    pub(super) fn of(address: IpAddr, own: &[IpAddr]) -> Self {
        let address = address.to_canonical();
        let scope = match address {
            IpAddr::V4(address) => Self::of_v4(address),
            IpAddr::V6(address) => Self::of_v6(address),
        };
        if scope == Self::Public && own.contains(&address) { Self::Own } else { scope }
    }

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Own => "host's own",
            Self::Private => "private",
            Self::Loopback => "loopback",
            Self::LinkLocal => "link-local",
        }
    }

    /// The documentation and benchmark ranges count as public: VPNs and egress gateways hand them
    /// out as stand-ins for public hosts.
    fn of_v4(address: Ipv4Addr) -> Self {
        match address.octets() {
            // Linux takes 0.0.0.0 to mean this machine.
            [0 | 127, ..] => Self::Loopback,
            [169, 254, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] => Self::LinkLocal,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => Self::Private,
            [192, 0, 0, _] | [224..=255, ..] => Self::Private,
            _ => Self::Public,
        }
    }

    fn of_v6(address: Ipv6Addr) -> Self {
        let embedded = |high: u16, low: u16| {
            Self::of_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
        };
        match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 0 | 1] => Self::Loopback,
            [0xfe80..=0xfebf, ..] | [0xfd00, 0xec2, ..] => Self::LinkLocal,
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            // Teredo hides the address that it leads to.
            [0x2001, 0, ..] => Self::Private,
            [0x2000..=0x3fff, ..] => Self::Public,
            _ => Self::Private,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Name(String),
    /// With its leading dot.
    Suffix(String),
    Range(IpNet),
}

fn split_port(text: &str) -> Result<(&str, Option<u16>), InvalidEntry> {
    let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, "")) => return Ok((host, None)),
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or_default()),
        // Several colons make an IPv6 address, which takes a port only after a bracket or a prefix.
        None => match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.contains('/') => (host, port),
            _ => return Ok((text, None)),
        },
    };
    match port.parse() {
        Ok(0) | Err(_) => Err(InvalidEntry("a port is a number from 1 to 65535")),
        Ok(port) => Ok((host, Some(port))),
    }
}

fn is_label(label: &str) -> bool {
    (1..=63).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
