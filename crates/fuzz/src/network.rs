//! A cell's requests to the proxy. The rules allow nothing, so no input is ever dialled.

use std::io::Cursor;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use takeback_sandbox::PackageIndex;
use takeback_sandbox::network::{Mirror, Mode, Network, Rules};

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let requests: [&[u8]; 5] = [
        b"GET http://127.0.0.100/0/a_b/a-1.whl HTTP/1.1\r\nAccept: +json\r\n\r\n",
        b"CONNECT a.invalid:443 HTTP/1.1\r\nHost: a.invalid\r\n\r\n",
        b"POST http://[::1]:8/a?b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
        b"\x05\x01\x00\x05\x01\x00\x03\x09a.invalid\x00\x50",
        b"\x05\x01\x00\x05\x01\x00\x01\x7f\x00\x00\x01\x00\x50",
    ];
    requests.map(Vec::from).into()
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    static NETWORK: LazyLock<Network> = LazyLock::new(|| {
        let rules = Rules::new(Mode::None, Vec::new());
        Network { mirror: Mirror::new(&PackageIndex::default(), &rules, false).0, rules }
    });
    let was_judged = AtomicBool::new(false);
    let note = |refusal: String| {
        // It goes into a status line, and into the cell's reply.
        assert!(!refusal.contains(char::is_control), "{refusal}");
        was_judged.store(true, Ordering::Relaxed);
    };
    let client = tokio::io::join(Cursor::new(bytes.to_vec()), tokio::io::sink());
    crate::block_on(NETWORK.serve(client, note));
    was_judged.load(Ordering::Relaxed)
}
