//! The exec tracker, over SPDY and WebSocket, lets the same bytes pass and owes the same ending however they arrive.

use super::Input;
use apilb::internals::exec::Tracker;
use http::HeaderMap;

pub(super) fn run(data: &[u8]) {
    let Some(Input { variant, piece, bytes }) = Input::of(data) else { return };
    let headers = match variant & 1 {
        0 => [("upgrade", "SPDY/3.1"), ("x-stream-protocol-version", "v4.channel.k8s.io")],
        _ => [("upgrade", "websocket"), ("sec-websocket-protocol", "v5.channel.k8s.io")],
    };
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    let (from_client, from_backend) = bytes.split_at(bytes.len().min(usize::from(variant >> 1)));
    assert_eq!(
        track(&headers, from_client, from_backend, piece),
        track(&headers, from_client, from_backend, bytes.len())
    );
}

/// How many of the backend's bytes pass, and the frames that follow them at a cut.
fn track(headers: &HeaderMap, from_client: &[u8], from_backend: &[u8], piece: usize) -> (usize, Option<Vec<u8>>) {
    let mut tracker = Tracker::new(headers).unwrap();
    let mut sent = 0;
    for end in (piece..from_client.len()).step_by(piece).chain([from_client.len()]) {
        sent += tracker.client_sent(&from_client[sent..end]).passed;
    }
    let mut passed = 0;
    for end in (piece..from_backend.len()).step_by(piece).chain([from_backend.len()]) {
        let scan = tracker.backend_sent(&from_backend[passed..end]);
        passed += scan.whole;
        assert!(passed <= end);
        if scan.failed {
            break;
        }
    }
    (passed, tracker.failure("the backend was cut off"))
}
