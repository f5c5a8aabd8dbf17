//! What a sandbox sends to the server, from the multiplexer's frames up to the messages.

use std::io::Cursor;

use serde_json::json;
use takeback_wire::{Channel, Event, Link, Outcome, Side};
use tokio::io::AsyncReadExt;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let output = json!({"kind": "display", "data": {"image/png": "AA=="}, "metadata": {}});
    let events = [
        json!({"Output": output}),
        json!({"Refused": {"TooManyBranches": {"limit": 1}}}),
        json!(Event::Answer(Outcome::default())),
    ];
    events.iter().map(|event| frame(event.to_string().as_bytes(), b"blob")).collect()
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    crate::block_on(async {
        // A sandbox that falls silent, so that the link stays up while its streams are read.
        let (silence, still_there) = tokio::io::duplex(1);
        let input = Cursor::new(bytes.to_vec()).chain(silence);
        let (link, mut streams) = Link::start(input, tokio::io::sink(), Side::Host);
        tokio::task::yield_now().await;
        let mut readers = Vec::new();
        while let Ok(stream) = streams.try_recv() {
            let mut receiver = Channel::new(stream).receiver;
            readers.push(tokio::spawn(async move {
                receiver.receive::<Event<Outcome>>().await.is_ok()
            }));
        }
        tokio::task::yield_now().await;
        drop((link, still_there));
        let mut understood = false;
        for reader in readers {
            understood |= reader.await.expect("a reader panicked");
        }
        understood
    })
}

/// A yamux data frame that opens stream 2 with one message.
fn frame(json: &[u8], blob: &[u8]) -> Vec<u8> {
    let lengths = [json.len(), blob.len()].map(|length| (length as u32).to_le_bytes());
    let message = [lengths.as_flattened(), json, blob].concat();
    [&[0, 0, 0, 1, 0, 0, 0, 2][..], &(message.len() as u32).to_be_bytes(), &message].concat()
}
