//! An exec that is cut fails with the reason, and one that ended properly keeps its own exit code.

use crate::support::exec::*;
use crate::support::*;
use serde_json::Value;

const SUCCESS: &[u8] = br#"{"metadata":{},"status":"Success"}"#;
const EXIT_3: &[u8] = br#"{"metadata":{},"status":"Failure","reason":"NonZeroExitCode","details":{"causes":[{"reason":"ExitCode","message":"3"}]}}"#;
const V4: &str = "v4.channel.k8s.io";
const V5: &str = "v5.channel.k8s.io";

/// The client's and the backend's end, just past a 101 that chose `version`.
async fn upgrade(rig: &Rig, target: &str, protocol: &str, version: &str) -> (Wire, Wire) {
    let (method, header) = match protocol {
        "websocket" => ("GET", "Sec-WebSocket-Protocol"),
        _ => ("POST", "X-Stream-Protocol-Version"),
    };
    let mut client = rig.dial().wire().await;
    let offered = format!("{header}: {V5}\r\n{header}: {version}\r\nX-Raw: 1\r\n");
    client.send(rig.dial().upgrade_request(method, target, protocol, &offered)).await;
    let (_, mut backend) = rig.backends.raw().await;
    let chosen = format!("Upgrade: {protocol}\r\n{header}: {version}");
    backend.send(format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\n{chosen}\r\n\r\n")).await;
    assert_eq!(client.head().await.status(), 101);
    (client, backend)
}

/// As [`upgrade`], with the streams 1, 3 and so on opened and accepted.
async fn spdy(rig: &Rig, target: &str, version: &str, streams: &[&str]) -> (Wire, Wire) {
    let (mut client, mut backend) = upgrade(rig, target, "SPDY/3.1", version).await;
    let (mut ours, mut theirs) = (Spdy::default(), Spdy::default());
    for (id, stream_type) in (1..).step_by(2).zip(streams) {
        let (open, accept) = (ours.open_stream(id, stream_type), theirs.accept_stream(id));
        client.send(&open).await;
        assert_eq!(backend.exactly(open.len()).await, open);
        backend.send(&accept).await;
        assert_eq!(client.exactly(accept.len()).await, accept);
    }
    (client, backend)
}

#[track_caller]
fn assert_failure(status: &[u8]) {
    let status: Value = serde_json::from_slice(status).expect("a Status");
    assert_eq!(status["status"], "Failure");
    assert_ne!(status["reason"], "NonZeroExitCode");
    assert!(status["message"].as_str().is_some_and(|message| message.contains("apilb")), "{status}");
}

fn on_stream(frames: &[(u32, Vec<u8>)], stream: u32) -> Vec<u8> {
    frames.iter().filter(|(id, _)| *id == stream).flat_map(|(_, data)| data.clone()).collect()
}

#[tokio::test]
async fn a_cut_spdy_exec_or_attach_fails_however_it_was_cut() {
    let rig = Rig::with(1).start().await;
    for (target, version) in [(EXEC, V4), ("/api/v1/namespaces/default/pods/box/attach", V5)] {
        for cut in ["reset", "fin", "close_notify", "goaway", "rst_stream"] {
            println!("{cut}");
            let (mut client, mut backend) = spdy(&rig, target, version, &["error", "stdout"]).await;
            let output = spdy_data(3, false, b"output");
            backend.send(&output).await;
            assert_eq!(client.exactly(output.len()).await, output);
            match cut {
                "reset" => backend.reset(),
                "fin" => drop(backend),
                last_words => {
                    match last_words {
                        "goaway" => backend.send(control(7, &[0, 0, 0, 3, 0, 0, 0, 0])).await,
                        "rst_stream" => backend.send(control(3, &[0, 0, 0, 1, 0, 0, 0, 5])).await,
                        _ => {}
                    }
                    backend.finish().await;
                }
            }
            let rest = client.rest().await;
            // After a GOAWAY or a reset of the error stream, kubectl reads no Status.
            assert_eq!(rest[..4], [0, 0, 0, 1], "the Status must come first");
            assert_failure(&on_stream(&spdy_frames(&rest), 1));
        }
    }
}

#[tokio::test]
async fn the_failure_goes_to_whichever_stream_was_opened_as_the_error_stream() {
    let rig = Rig::with(1).start().await;
    let (mut client, backend) = spdy(&rig, EXEC, V4, &["stdin", "stdout", "error", "resize"]).await;
    backend.reset();
    let frames = spdy_frames(&client.rest().await);
    assert_failure(&on_stream(&frames, 5));
    assert_eq!([on_stream(&frames, 1), on_stream(&frames, 3)], [b""; 2]);
}

#[tokio::test]
async fn a_cut_in_the_middle_of_heavy_output_leaves_whole_frames_and_a_failure() {
    let rig = Rig::with(1).start().await;
    let output = noise(2_000_000);
    for missing in [1, 20_000, 32_003] {
        let (mut client, mut backend) = spdy(&rig, EXEC, V4, &["error", "stdout"]).await;
        let bytes: Vec<u8> = output.chunks(40_000).flat_map(|chunk| spdy_data(3, false, chunk)).collect();
        let (received, ()) = tokio::join!(client.rest(), async {
            backend.send(&bytes[..bytes.len() - missing]).await;
            backend.finish().await;
        });
        let frames = spdy_frames(&received);
        assert!(on_stream(&frames, 3) == output[..1_960_000]);
        assert_failure(&on_stream(&frames, 1));

        let (mut client, mut backend) = upgrade(&rig, EXEC, "websocket", V5).await;
        let bytes: Vec<u8> = output.chunks(100_000).flat_map(|chunk| websocket_data(1, chunk)).collect();
        let (received, ()) = tokio::join!(client.rest(), async {
            backend.send(&bytes[..bytes.len() - missing]).await;
            backend.finish().await;
        });
        let frames = websocket_frames(&received);
        assert_eq!(frames.len(), 19 + 2);
        assert_websocket_failure(&frames[19..]);
    }
}

#[track_caller]
fn assert_websocket_failure(frames: &[(u8, Vec<u8>)]) {
    let [(BINARY, status), (CLOSE, close)] = frames else { panic!("not a Status and a close: {frames:?}") };
    assert_eq!((status[0], &close[..2]), (3, &1000u16.to_be_bytes()[..]));
    assert_failure(&status[1..]);
}

#[tokio::test]
async fn a_cut_websocket_exec_fails_also_when_the_backend_closes_politely() {
    let rig = Rig::with(1).start().await;
    for (version, polite) in [(V5, false), (V4, false), (V5, true)] {
        let (mut client, mut backend) = upgrade(&rig, EXEC, "websocket", version).await;
        // The kubelet opens with an empty message, on the error channel if there is no output.
        let opening = [websocket_data(3, b""), websocket_data(1, b"output")].concat();
        backend.send(&opening).await;
        assert_eq!(client.exactly(opening.len()).await, opening);
        if polite {
            backend.send(websocket_frame(CLOSE, &1000u16.to_be_bytes())).await;
            backend.finish().await;
        } else {
            backend.reset();
        }
        assert_websocket_failure(&websocket_frames(&client.rest().await));
    }
}

#[tokio::test]
async fn an_exec_that_ended_properly_passes_byte_for_byte_however_it_is_split() {
    let rig = Rig::with(1).start().await;
    for status in [SUCCESS, EXIT_3] {
        let (start, end) = status.split_at(20);
        let ping = control(6, &[0, 0, 0, 2]);
        let endings = [
            (true, [spdy_data(3, true, b"out"), ping, spdy_data(1, false, status), spdy_data(1, true, b"")].concat()),
            (true, [spdy_data(1, false, start), spdy_data(3, false, b"late"), spdy_data(1, false, end)].concat()),
            (true, [spdy_data(1, false, status), control(7, &[0; 8])].concat()),
            (false, [websocket_data(1, b"out"), websocket_data(3, status), websocket_frame(CLOSE, &[3, 232])].concat()),
            (
                false,
                [websocket_frame(2, &[&[3], start].concat()), websocket_frame(0x89, b""), websocket_frame(0x80, end)]
                    .concat(),
            ),
        ];
        for (over_spdy, bytes) in endings {
            for size in [1, 4096] {
                let (mut client, mut backend) = match over_spdy {
                    true => spdy(&rig, EXEC, V4, &["error", "stdout"]).await,
                    false => upgrade(&rig, EXEC, "websocket", V5).await,
                };
                for piece in bytes.chunks(size) {
                    backend.send(piece).await;
                }
                drop(backend);
                assert_eq!(client.rest().await, bytes);
            }
        }
    }
}

#[tokio::test]
async fn older_protocols_and_other_tunnels_are_never_looked_into() {
    let rig = Rig::with(1).start().await;
    let others = [
        (EXEC, "v3.channel.k8s.io"),
        (EXEC, "channel.k8s.io"),
        ("/api/v1/namespaces/default/pods/box/portforward", V4),
        ("/api/v1/namespaces/default/pods/box/proxy/exec", V4),
    ];
    for (target, version) in others {
        for over_spdy in [true, false] {
            let ((mut client, mut backend), frame) = match over_spdy {
                true => (spdy(&rig, target, version, &["error"]).await, spdy_data(3, false, b"output")),
                false => (upgrade(&rig, target, "websocket", version).await, websocket_data(1, b"some output")),
            };
            backend.send(&frame[..10]).await;
            assert_eq!(client.exactly(10).await, frame[..10]);
            drop(backend);
            assert_eq!(client.rest().await, b"", "{target}, {version}");
        }
    }
}

#[tokio::test]
async fn a_frame_too_large_to_hold_is_relayed_and_nothing_is_written_into_it() {
    let rig = Rig::with(1).start().await;
    let (mut client, mut backend) = upgrade(&rig, EXEC, "websocket", V5).await;
    let bytes = [&[BINARY, 127][..], &(1u64 << 40).to_be_bytes(), &[1], &noise(20 << 20)].concat();
    let (received, ()) = tokio::join!(client.exactly(bytes.len()), backend.send(&bytes));
    assert!(received == bytes);
    drop(backend);
    assert_eq!(client.rest().await, b"");
}

#[tokio::test]
async fn an_exec_on_a_killed_or_frozen_backend_fails() {
    let faults: [fn(&Backend); 2] = [Backend::kill, Backend::freeze];
    for fault in faults {
        let rig = Rig::with(2).impatient_probes().start().await;
        let mut exec = echoing_exec(&rig.dial()).await;
        assert_exec_echoes(&mut exec, "hello").await;
        fault(&rig.backends[rig.backends.last("/exec").backend]);
        assert_failure(&on_stream(&spdy_frames(&exec.rest().await), 1));
    }
}
