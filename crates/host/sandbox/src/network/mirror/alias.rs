//! Lets uv call the mirror by the index's own address, which it writes into lock files.
//!
//! The proxy hands uv's requests for that address to the mirror. They never leave the host
//! unchecked, so uv is told to take any certificate there, and the sandbox needs no authority.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::pki_types::PrivateKeyDer;
use tokio_rustls::TlsAcceptor;
use url::Url;

use crate::index::Source;
use crate::network::address::Target;
use crate::network::rules::Rules;

const PYPI: &str = "pypi.org";
const PYPI_FILES: &str = "https://files.pythonhosted.org";
/// The sandbox's `no_proxy` keeps requests for these from the proxy.
const OWN_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];
const MAX_GUESSES: usize = 3;

/// The hosts under whose names the mirror serves this source. Empty if it has no alias.
pub(super) fn hosts(source: &Source, rules: &Rules) -> Vec<Target> {
    let Source { url, login, is_index } = source;
    let host = url.host_str().unwrap_or_default();
    // An index that takes no login may take a token in its path, which cells must not see.
    let may_hold_token = url.query().is_some()
        || login.is_none() && url.path().contains(|it: char| it.is_numeric() || it.is_uppercase());
    // On a host that cells may reach, uv may want more than the mirror has.
    let can_stand_for = |url: &Url| Target::of(url).filter(|it| host == PYPI || !rules.opens(it));
    if !is_index || may_hold_token || OWN_HOSTS.contains(&host) {
        return Vec::new();
    }
    let Some(index) = can_stand_for(url) else { return Vec::new() };
    let files = Url::parse(PYPI_FILES).ok().and_then(|url| can_stand_for(&url));
    [index].into_iter().chain(files).collect()
}

/// The projects that a file may belong to, as an old name may have a dash before a digit.
pub(super) fn projects_of(file: &str) -> impl Iterator<Item = &str> {
    let ends = file.match_indices('-').map(|(end, _)| end);
    let ends = ends.filter(|end| file[end + 1..].starts_with(|it: char| it.is_ascii_digit()));
    ends.take(MAX_GUESSES).map(|end| &file[..end])
}

pub(in crate::network) fn tls() -> io::Result<TlsAcceptor> {
    static ACCEPTOR: LazyLock<anyhow::Result<TlsAcceptor>> = LazyLock::new(|| {
        let made = rcgen::generate_simple_self_signed(["mirror.invalid".to_owned()])?;
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let settings = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key)?;
        Ok(Arc::new(settings).into())
    });
    ACCEPTOR.as_ref().cloned().map_err(|error| io::Error::other(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::Mode;

    fn aliases(address: &str, mode: Mode) -> Vec<String> {
        let source = Source::parse(address, true).unwrap();
        hosts(&source, &Rules::new(mode, Vec::new())).iter().map(Target::to_string).collect()
    }

    #[test]
    fn pypi_and_its_files_have_an_alias_on_any_network() {
        for mode in [Mode::List, Mode::Open] {
            let found = aliases("https://pypi.org/simple", mode);
            assert_eq!(found, ["pypi.org:443", "files.pythonhosted.org:443"]);
        }
        assert!(aliases("https://corp.example/simple", Mode::Open).is_empty());
    }

    #[test]
    fn an_address_that_may_hold_a_token_has_none() {
        assert!(aliases("https://corp.example/x7Kp2/simple", Mode::List).is_empty());
        assert!(aliases("https://corp.example/simple?key=abc", Mode::List).is_empty());
        assert!(!aliases("https://me:hush@corp.example/v4/simple", Mode::List).is_empty());
    }

    #[test]
    fn a_files_name_gives_its_project() {
        assert!(projects_of("six-1.0-py3-none-any.whl").eq(["six"]));
        assert!(projects_of("flake8-2020-1.8.tar.gz").eq(["flake8", "flake8-2020"]));
    }
}
