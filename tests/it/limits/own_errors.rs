//! apilb's own refusals reach the client whole, and say why.

use crate::support::*;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;

/// The frames of these kinds, up to and including the first of kind `last`.
async fn frames_through(wire: &mut Wire, last: u8) -> Vec<(u8, Vec<u8>)> {
    let mut frames = Vec::new();
    while frames.last().is_none_or(|(kind, _)| *kind != last) {
        let (kind, _, payload) = wire.h2_frame().await;
        frames.extend([DATA, HEADERS, RST_STREAM, PING, GOAWAY].contains(&kind).then_some((kind, payload)));
    }
    frames
}

#[tokio::test]
async fn a_401_comes_before_its_goaway_and_does_not_reset_the_upload_at_once() {
    let rig = Rig::with(1).start().await;
    let mut wire = rig.dial().cert(&Spec::user("eve").issue_by(&Ca::new("another CA"))).h2_wire().await;
    wire.send(h2_frame(HEADERS, 4, 1, b"\x83\x87\x04\x04/api\x01\x08api.test")).await;
    let kinds: Vec<_> = frames_through(&mut wire, GOAWAY).await.into_iter().map(|(kind, _)| kind).collect();
    assert_eq!(kinds, [HEADERS, DATA, GOAWAY]);
}

#[tokio::test]
async fn a_blocks_403_leaves_the_client_time_to_finish_its_upload() {
    let rig = Rig::with(1).set("pools.api.block", vec!["user:eve"]).start().await;
    let mut wire = rig.dial().cert(&Spec::user("eve").issue()).h2_wire().await;
    let sent = std::time::Instant::now();
    wire.send(h2_frame(HEADERS, 4, 1, b"\x83\x87\x04\x04/api\x01\x08api.test")).await;
    assert_eq!(frames_through(&mut wire, RST_STREAM).await.len(), 3);
    assert!(sent.elapsed().as_millis() >= 400, "the stream was reset after {:?}", sent.elapsed());
}

#[tokio::test]
async fn a_url_that_is_too_long_fails_at_once_with_its_own_limit_named() {
    let rig = Rig::with(1).start().await;
    let target = format!("/api?{}", "a".repeat(70_000 - 5));
    let mut wire = rig.dial().wire().await;
    wire.send(format!("GET {target} HTTP/1.1\r\nHost: api.test\r\n\r\n")).await;
    let (head, body) = wire.response().await;
    let status: serde_json::Value = serde_json::from_slice(&body).unwrap();
    assert!(head.status() == 414 && status["message"].as_str().unwrap().contains("65534 bytes"), "{status}");

    // HPACK writes 70,000 as 127 and then 69,873 in groups of seven bits.
    let block = [&b"\x82\x87\x01\x08api.test\x04\x7f\xf1\xa1\x04"[..], target.as_bytes()].concat();
    let mut wire = rig.dial().h2_wire().await;
    for (nth, part) in block.chunks(16_000).enumerate() {
        let (kind, flags) =
            if nth == 0 { (HEADERS, 1) } else { (CONTINUATION, if part.len() < 16_000 { 4 } else { 0 }) };
        wire.send(h2_frame(kind, flags, 1, part)).await;
    }
    // Go's client sends a request again after PROTOCOL_ERROR, but not after ENHANCE_YOUR_CALM.
    assert_eq!(frames_through(&mut wire, RST_STREAM).await, [(RST_STREAM, vec![0, 0, 0, 0xb])]);
    wire.send(h2_get(3, "/api")).await;
    assert_eq!(frames_through(&mut wire, HEADERS).await.len(), 1);
    rig.logged(&["URL is longer"]).await;
    assert!(!rig.log().contains("header_bytes"));
}
