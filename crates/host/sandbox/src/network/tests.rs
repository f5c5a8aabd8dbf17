//! Address rules are checked as pure functions. Connections go only to listeners made here, and
//! names under `localhost` and `invalid` never scope DNS.

use std::net::IpAddr;
use std::sync::Mutex;

use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::address::{Host, Scope, Target};
use super::{Allowed, Mirror, Mode, Network, Rules};
use crate::PackageIndex;

#[test]
fn entries_cover_names_ranges_and_ports() {
    let list = [
        "Example.COM.",
        "*.files.example:443",
        "10.1.0.0/16:5432",
        "[fd12::1]:80",
        "bücher.example",
    ];
    let rules = rules(Mode::List, &list);
    for (host, port, allowed) in [
        ("example.com", 22, true),
        ("EXAMPLE.com.", 443, true),
        ("www.example.com", 443, false),
        ("notexample.com", 443, false),
        ("a.b.files.example", 443, true),
        ("a.files.example", 80, false),
        ("files.example", 443, false),
        ("myfiles.example", 443, false),
        ("10.1.2.3", 5432, true),
        ("::ffff:10.1.2.3", 5432, true),
        ("10.1.2.3", 22, false),
        ("10.2.0.1", 5432, false),
        ("[fd12::1]", 80, true),
        ("xn--bcher-kva.example", 80, true),
    ] {
        assert_eq!(allows(&rules, host, port), allowed, "{host}:{port}");
    }
}

#[test]
fn a_bad_entry_says_what_is_wrong() {
    for (entry, cause) in [
        ("https://example.com", "a URL"),
        ("*", "--network open"),
        ("example.com:0", "1 to 65535"),
        ("example.com:http", "1 to 65535"),
        ("10.0.0.0/33", "no CIDR range"),
        ("a.*.example", "no host name"),
        ("*.10.0.0.1", "no host name"),
        ("", "no host name"),
    ] {
        let error = entry.parse::<Allowed>().unwrap_err().to_string();
        assert!(error.contains(cause), "{entry}: {error}");
    }
}

#[test]
fn every_spelling_of_a_private_address_is_seen() {
    for (scope, spellings) in [
        (Scope::Loopback, "127.0.0.1 0.0.0.0 2130706433 0x7f.1 0177.0.0.1 ::1 :: ::ffff:127.0.0.1"),
        (Scope::LinkLocal, "169.254.1.1 fe80::1 64:ff9b::a9fe:101 2002:a9fe:101::"),
        (Scope::Private, "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 224.0.0.1 fd12::1 ::10.0.0.1"),
        (Scope::Public, "203.0.113.7 172.32.0.1 2001:db8::1 64:ff9b::cb00:7107"),
    ] {
        for spelling in spellings.split(' ') {
            let Some(Host::Address(address)) = Host::parse(spelling) else { panic!("{spelling}") };
            assert_eq!(Scope::of(address, &[]), scope, "{spelling}");
        }
    }
}

#[test]
fn a_name_may_resolve_to_a_private_address_only_if_that_is_listed() {
    for mode in [Mode::List, Mode::Open] {
        let rules = rules(mode, &["app.example", "10.0.0.9"]);
        let check = |address| rules.check_address(&target("app.example", 443), ip(address), &[]);
        assert!(check("203.0.113.7").is_ok());
        assert!(check("10.0.0.9").is_ok());
        assert_eq!(
            check("10.0.0.8").unwrap_err().to_string(),
            "Network refused: app.example:443 resolves to the private address 10.0.0.8. \
             To allow it, start takeback with --allowed-domain 10.0.0.8:443"
        );
    }
}

#[test]
fn the_hosts_own_public_address_is_refused_unless_it_is_listed() {
    let own = [ip("203.0.113.7"), ip("2001:db8::7")];
    for mode in [Mode::List, Mode::Open] {
        let rules = rules(mode, &["app.example", "203.0.113.7:8080"]);
        let check =
            |host, port, address| rules.check_address(&target(host, port), ip(address), &own);
        for address in ["203.0.113.7", "::ffff:203.0.113.7", "2001:db8::7"] {
            assert!(check(address, 22, address).is_err(), "{address}");
            let refusal = check("app.example", 22, address).unwrap_err().to_string();
            assert!(refusal.contains("resolves to the host's own address"), "{refusal}");
        }
        assert!(check("app.example", 8080, "203.0.113.7").is_ok());
        assert!(check("app.example", 22, "203.0.113.8").is_ok());
    }
}

#[test]
fn the_mirror_fetches_from_public_and_listed_addresses_and_from_the_indexs_own() {
    let rules = rules(Mode::List, &["10.0.0.9:443"]);
    let (own, index) = ([ip("203.0.113.7")], [ip("10.0.0.8"), ip("169.254.1.1")]);
    for (address, is_allowed) in [
        ("203.0.113.8", true),
        ("10.0.0.8", true),
        ("10.0.0.9", true),
        ("10.0.0.10", false),
        ("127.0.0.1", false),
        ("203.0.113.7", false),
        ("169.254.1.1", false),
    ] {
        let verdict =
            rules.check_download(&target("files.example", 443), ip(address), &own, &index);
        assert_eq!(verdict.is_ok(), is_allowed, "{address}");
    }
}

#[test]
fn none_and_open_replace_the_list() {
    assert!(!allows(&rules(Mode::None, &["example.com"]), "example.com", 443));
    let open = rules(Mode::Open, &[]);
    assert!(allows(&open, "example.com", 443));
    assert!(allows(&open, "203.0.113.7", 443));
    assert!(!allows(&open, "192.168.0.1", 443));
}

#[tokio::test]
async fn connect_carries_bytes_sent_ahead_of_the_reply() {
    let (port, server) = listen("pong").await;
    let request = format!("CONNECT 127.0.0.1:{port} HTTP/1.1\r\n\r\nping\r\n\r\n");
    let (reply, _) = exchange(rules(Mode::List, &["127.0.0.1"]), request).await;
    assert_eq!(reply, b"HTTP/1.1 200 OK\r\n\r\npong");
    assert_eq!(server.await.unwrap(), "ping\r\n\r\n");
}

#[tokio::test]
async fn each_plain_request_on_a_connection_is_judged() {
    let (port, server) = listen("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi").await;
    let requests = format!(
        "GET http://127.0.0.1:{port}/a?b HTTP/1.1\r\nHost: other.invalid\r\nProxy-Connection: x\r\n\r\n\
         GET http://other.invalid/ HTTP/1.1\r\n\r\n"
    );
    let (reply, refusals) = exchange(rules(Mode::List, &["127.0.0.1"]), requests).await;
    assert_eq!(
        server.await.unwrap(),
        format!("GET /a?b HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n")
    );
    let refusal = "Network refused: other.invalid:80 is not on the allow-list. \
                   To allow it, start takeback with --allowed-domain other.invalid:80";
    assert_eq!(refusals, [refusal]);
    assert!(String::from_utf8_lossy(&reply).contains(&format!("hiHTTP/1.1 403 {refusal}\r\n")));
}

#[tokio::test]
async fn socks_reaches_a_name_only_if_its_private_address_is_listed() {
    let (port, _server) = listen("pong").await;
    let request =
        [b"\x05\x01\x00\x05\x01\x00\x03\x0cdb.localhost", &port.to_be_bytes()[..], b"\r\n\r\n"]
            .concat();
    let (reply, refusals) = exchange(rules(Mode::List, &["db.localhost"]), &request).await;
    assert_eq!(reply, b"\x05\x00\x05\x02\x00\x01\0\0\0\0\0\0");
    assert!(refusals[0].ends_with(&format!("--allowed-domain 127.0.0.1:{port}")));
    let (reply, _) = exchange(rules(Mode::List, &["db.localhost", "127.0.0.1"]), request).await;
    assert_eq!(reply, b"\x05\x00\x05\x00\x00\x01\0\0\0\0\0\0pong");
}

#[tokio::test]
async fn the_hosts_own_proxy_is_used_with_its_credentials() {
    for (request, forwarded) in [
        ("CONNECT app.invalid:443", "CONNECT app.invalid:443 HTTP/1.1\r\n"),
        ("GET http://APP.invalid:80/x", "GET http://app.invalid/x HTTP/1.1\r\n"),
    ] {
        let (port, proxy) = listen("HTTP/1.1 200 OK\r\n\r\nhello").await;
        let mut rules = rules(Mode::List, &["app.invalid"]);
        rules.upstream = Matcher::builder().all(format!("http://me:pw@127.0.0.1:{port}")).build();
        let (reply, _) = exchange(rules, format!("{request} HTTP/1.1\r\n\r\n")).await;
        assert!(String::from_utf8_lossy(&reply).contains("hello"));
        let seen = proxy.await.unwrap();
        assert!(seen.starts_with(forwarded) && seen.contains(": Basic bWU6cHc=\r\n"), "{seen}");
    }
}

#[tokio::test]
async fn no_proxy_bypasses_the_hosts_own_proxy() {
    let (port, proxy) = listen("HTTP/1.1 200 OK\r\n\r\n").await;
    let mut rules = rules(Mode::List, &["app.invalid"]);
    rules.upstream = Matcher::builder().all(format!("127.0.0.1:{port}")).no(".invalid").build();
    let (reply, _) = exchange(rules, "CONNECT app.invalid:443 HTTP/1.1\r\n\r\n").await;
    assert!(reply.starts_with(b"HTTP/1.1 502 Cannot reach app.invalid:443: no such host"));
    assert!(!proxy.is_finished());
}

/// With no network allowed, whatever a mangled request names is refused before any lookup.
#[tokio::test]
async fn mangled_requests_end_without_a_panic_or_a_tunnel() {
    let samples: [&[u8]; 4] = [
        b"CONNECT app.invalid:443 HTTP/1.1\r\nHost: app.invalid\r\n\r\n",
        b"POST http://u:p@[::1]:81/a?b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
        b"\x05\x02\x00\x02\x05\x01\x00\x03\x0bapp.invalid\x01\xbb",
        b"\x05\x01\x00\x05\x01\x00\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x00\x50",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for round in 0..4000 {
        let mut request = samples[round % samples.len()].to_vec();
        for _ in 0..random.usize(1..4) {
            let place = random.usize(..request.len());
            match random.u8(..3) {
                0 => request[place] = random.u8(..),
                1 => request.insert(place, random.u8(..)),
                _ => drop(request.remove(place)),
            }
        }
        let (reply, refusals) = exchange(rules(Mode::None, &[]), &request).await;
        assert!(reply.get(9) != Some(&b'2') && !reply.starts_with(b"\x05\0\x05\0"), "{request:?}");
        assert!(refusals.iter().all(|line| !line.contains(char::is_control)), "{request:?}");
        refused += refusals.len();
    }
    assert!(refused > 100, "only {refused} requests got as far as the rules");
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// As far as can be told without a lookup.
fn allows(rules: &Rules, host: &str, port: u16) -> bool {
    let target = target(host, port);
    rules.check_target(&target).is_ok()
        && match target.host {
            Host::Address(address) => rules.check_address(&target, address, &[]).is_ok(),
            Host::Name(_) => true,
        }
}

fn rules(mode: Mode, allowed: &[&str]) -> Rules {
    let mut rules = Rules::new(mode, allowed.iter().map(|entry| entry.parse().unwrap()).collect());
    rules.upstream = Matcher::builder().build();
    rules
}

fn target(host: &str, port: u16) -> Target {
    Target { host: Host::parse(host).unwrap(), port }
}

/// A server that reads one connection up to a blank line, answers, and returns what it read.
async fn listen(answer: &'static str) -> (u16, JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut seen = String::new();
        while !seen.ends_with("\r\n\r\n") {
            seen.push(stream.read_u8().await.unwrap().into());
        }
        stream.write_all(answer.as_bytes()).await.unwrap();
        seen
    });
    (port, server)
}

/// Sends the bytes to the proxy, and returns its whole reply and its refusals.
async fn exchange(rules: Rules, request: impl AsRef<[u8]>) -> (Vec<u8>, Vec<String>) {
    let (mut client, proxy) = tokio::io::duplex(1 << 16);
    client.write_all(request.as_ref()).await.unwrap();
    client.shutdown().await.unwrap();
    let refusals = Mutex::new(Vec::new());
    let network = Network { mirror: Mirror::new(&PackageIndex::default(), &rules, false).0, rules };
    network.serve(proxy, |line| refusals.lock().unwrap().push(line)).await;
    let mut reply = Vec::new();
    client.read_to_end(&mut reply).await.unwrap();
    (reply, refusals.into_inner().unwrap())
}
