//! The Host and Origin checks, which keep web pages from reaching the server through a browser.

use std::net::IpAddr;
use std::str::FromStr;

use axum::http::uri::{Authority, Uri};

/// In lower case, without a port or a final dot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct HostName(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Origin {
    scheme: String,
    host: HostName,
    port: Option<u16>,
}

/// A page can make its own name resolve to us, but cannot do that with an address or `localhost`.
pub(super) fn is_allowed_host(header: &str, allowed: &[HostName]) -> bool {
    header.parse().is_ok_and(|host: HostName| {
        host.is_loopback()
            || host.address().is_some()
            || allowed.iter().any(|other| *other == host || other.0 == "*")
    })
}

/// Beside the list, only the server's own address on loopback: another port is another program.
pub(super) fn is_allowed_origin(header: &str, allowed: &[Origin], own_port: u16) -> bool {
    header.parse().is_ok_and(|origin: Origin| {
        allowed.contains(&origin) || (origin.host.is_loopback() && origin.port == Some(own_port))
    })
}

impl HostName {
    fn address(&self) -> Option<IpAddr> {
        self.0.trim_start_matches('[').trim_end_matches(']').parse().ok()
    }

    fn is_loopback(&self) -> bool {
        self.0 == "localhost" || self.address().is_some_and(|address| address.is_loopback())
    }
}

impl FromStr for HostName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = text.trim().parse::<Authority>().ok().filter(|_| !text.contains('@'));
        match authority.as_ref().map(|authority| authority.host().trim_end_matches('.')) {
            Some(host) if host == "*" || !(host.is_empty() || host.contains('*')) => {
                Ok(Self(host.to_ascii_lowercase()))
            }
            _ => Err("expected a host name such as takeback.example.com, or *"),
        }
    }
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let uri = text.trim().parse::<Uri>().ok().filter(|uri| uri.path() == "/")?;
            let scheme = uri.scheme_str()?.to_ascii_lowercase();
            let host = uri.authority()?.as_str().parse().ok().filter(|_| !text.contains('*'))?;
            let usual_port = match scheme.as_str() {
                "http" => Some(80),
                "https" => Some(443),
                _ => None,
            };
            Some(Self { scheme, host, port: uri.port_u16().or(usual_port) })
        };
        parse().ok_or("expected a scheme and a host, such as https://app.example.com")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_an_address_localhost_or_on_the_list() {
        let allowed = ["Team.Example.com".parse().unwrap()];
        for host in ["localhost:1", "LOCALHOST.", "[::1]:80", "10.1.2.3", "team.example.com:443"] {
            assert!(is_allowed_host(host, &allowed), "{host}");
        }
        for host in
            ["", "*", "example.com", "localhost.example", "127.0.0.1.example", "a@localhost"]
        {
            assert!(!is_allowed_host(host, &allowed), "{host}");
        }
        assert!(is_allowed_host("example.com", &["*".parse().unwrap()]));
    }

    #[test]
    fn an_origin_matches_in_scheme_host_and_port() {
        let allowed = ["https://App.example.com/".parse().unwrap()];
        for origin in ["https://app.example.com", "https://app.example.com:443", "http://[::1]:81"]
        {
            assert!(is_allowed_origin(origin, &allowed, 81), "{origin}");
        }
        for origin in [
            "null",
            "",
            "http://app.example.com",
            "https://app.example.com:8443",
            "http://localhost:3000",
            "http://10.1.2.3:81",
        ] {
            assert!(!is_allowed_origin(origin, &allowed, 81), "{origin}");
        }
    }
}
