//! Jupyter's messages as signed ZeroMQ frames.
//!
//! Contents stay plain JSON. The `jupyter-protocol` crate's types reject a request that lacks a
//! field, which leaves its sender with no reply, and a kernel must pass on any MIME bundle.

use bytes::Bytes;
use data_encoding::HEXLOWER;
use ring::hmac;
use serde_json::{Value, json};
use zeromq::ZmqMessage;

pub(super) const PROTOCOL_VERSION: &str = "5.3";
const DELIMITER: &[u8] = b"<IDS|MSG>";

/// A message from a front end.
#[derive(Debug, Clone)]
pub struct Message {
    pub message_type: String,
    pub content: Value,
    pub metadata: Value,
    pub(super) header: Bytes,
    pub(super) identities: Vec<Bytes>,
}

pub(super) struct Codec {
    key: Option<hmac::Key>,
    session: String,
}

impl Codec {
    /// An empty key turns signing off.
    pub(super) fn new(key: &str) -> Self {
        let key = (!key.is_empty()).then(|| hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()));
        Self { key, session: uuid::Uuid::new_v4().to_string() }
    }

    pub(super) fn decode(&self, message: ZmqMessage) -> Result<Message, &'static str> {
        let frames = message.into_vec();
        let start =
            frames.iter().position(|frame| frame == DELIMITER).ok_or("it has no delimiter")?;
        let [signature, header, parent, metadata, content, ..] = &frames[start + 1..] else {
            return Err("it has too few parts");
        };
        if let Some(key) = &self.key {
            let signed = [header, parent, metadata, content].map(|part| &part[..]).concat();
            let signature = HEXLOWER.decode(signature).unwrap_or_default();
            hmac::verify(key, &signed, &signature).map_err(|_| "its signature is wrong")?;
        }
        let parse = |part: &[u8]| {
            crate::python_json::parse(&String::from_utf8_lossy(part)).map_err(|_| "it is not JSON")
        };
        Ok(Message {
            message_type: parse(header)?["msg_type"].as_str().ok_or("it has no type")?.into(),
            content: parse(content)?,
            metadata: parse(metadata)?,
            header: header.clone(),
            identities: frames[..start].to_vec(),
        })
    }

    pub(super) fn encode(
        &self,
        route: &[Bytes],
        message_type: &str,
        parent: &Bytes,
        content: &Value,
    ) -> ZmqMessage {
        let header = header(message_type, &self.session).to_string();
        let content = crate::python_json::to_string(content);
        let parts = [header.into(), parent.clone(), Bytes::from_static(b"{}"), content.into()];
        let signature = self.key.as_ref().map_or_else(String::new, |key| {
            let mut context = hmac::Context::with_key(key);
            parts.iter().for_each(|part| context.update(part));
            HEXLOWER.encode(context.sign().as_ref())
        });
        let frames = [route, &[DELIMITER.into(), signature.into()], &parts].concat();
        frames.try_into().expect("a message has frames")
    }
}

pub(crate) fn header(message_type: &str, session: &str) -> Value {
    json!({
        "msg_id": uuid::Uuid::new_v4().to_string(),
        "msg_type": message_type,
        "session": session,
        "username": "takeback",
        "date": format!("{:.6}", jiff::Timestamp::now()),
        "version": PROTOCOL_VERSION,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_message_signed_with_the_key_is_accepted() {
        let signed = |key| {
            Codec::new(key).encode(&["peer".into()], "x_request", &"{}".into(), &json!({"a": 1}))
        };
        let codec = Codec::new("secret");
        let request = codec.decode(signed("secret")).unwrap();
        assert_eq!((request.content, request.identities), (json!({"a": 1}), vec!["peer".into()]));
        for key in ["other", ""] {
            assert_eq!(codec.decode(signed(key)).unwrap_err(), "its signature is wrong");
        }
        assert_eq!(codec.decode(DELIMITER.to_vec().into()).unwrap_err(), "it has too few parts");
    }
}
