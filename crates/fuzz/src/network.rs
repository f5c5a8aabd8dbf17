//! A cell's requests to the proxy. The rules allow nothing, so no input is ever dialled.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use takeback_sandbox::network::{Mode, Rules, serve};

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let requests: [&[u8]; 4] = [
        b"CONNECT a.invalid:443 HTTP/1.1\r\nHost: a.invalid\r\n\r\n",
        b"POST http://[::1]:8/a?b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
        b"\x05\x01\x00\x05\x01\x00\x03\x09a.invalid\x00\x50",
        b"\x05\x01\x00\x05\x01\x00\x01\x7f\x00\x00\x01\x00\x50",
    ];
    requests.map(Vec::from).into()
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    thread_local!(static RULES: Arc<Rules> = Rules::new(Mode::None, Vec::new(), Vec::new()).into());
    let was_judged = Arc::new(AtomicBool::new(false));
    let on_refusal = {
        let was_judged = was_judged.clone();
        move |refusal: takeback_sandbox::network::Refusal| {
            // It goes into a status line, and into the cell's reply.
            assert!(!refusal.to_string().contains(char::is_control), "{refusal}");
            was_judged.store(true, Ordering::Relaxed);
        }
    };
    let client = tokio::io::join(Cursor::new(bytes.to_vec()), tokio::io::sink());
    crate::block_on(serve(client, RULES.with(Arc::clone), on_refusal));
    was_judged.load(Ordering::Relaxed)
}
