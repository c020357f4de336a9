//! Upgrades, and how a tunnel ends. What holds for a tunnel holds for a passthrough connection too.

use crate::support::exec::EXEC;
use crate::support::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const GRANTED: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n";
const FORWARD: &str = "/api/v1/namespaces/default/pods/box/portforward";

/// The client's and the backend's end of an open tunnel.
async fn tunnel(rig: &Rig) -> (Wire, Wire) {
    let mut client = rig.dial().wire().await;
    client.send(rig.dial().upgrade_request("POST", FORWARD, "SPDY/3.1", "X-Raw: 1\r\n")).await;
    let (_, mut backend) = rig.backends.raw().await;
    backend.send(GRANTED).await;
    assert_eq!(client.head().await.status(), 101);
    (client, backend)
}

async fn in_both_modes(test: impl AsyncFn(&Rig)) {
    for (mode, plan) in [("terminate", Rig::with(1)), ("passthrough", Rig::with(1).passthrough())] {
        println!("{mode}");
        test(&plan.start().await).await;
    }
}

#[tokio::test]
async fn spdy_and_websocket_work_on_any_path() {
    let rig = Rig::with(1).start().await;
    let paths = [
        EXEC,
        FORWARD,
        "/api/v1/namespaces/default/pods/box/attach",
        "/api/v1/namespaces/default/services/web/proxy/socket",
        "/api/v1/pods?watch=true",
        "/apis/subresources.kubevirt.io/v1/namespaces/default/virtualmachineinstances/vm/console",
    ];
    for path in paths {
        for (method, protocol) in [("POST", "SPDY/3.1"), ("GET", "websocket"), ("GET", "something/else")] {
            let mut wire = rig.dial().wire().await;
            wire.send(rig.dial().upgrade_request(method, path, protocol, "")).await;
            let head = wire.head().await;
            assert_eq!((head.status(), values(&head.headers, "upgrade")), (101, vec![protocol.into()]), "{path}");
            let seen = rig.backends.last(path);
            assert_eq!((seen.method.as_str(), &*seen.target), (method, path));
            wire.assert_echoes().await;
        }
    }
}

/// nginx, speaking HTTP/1.0, makes it `Connection: close, Upgrade`, and the kubelet then refuses every exec.
#[tokio::test]
async fn exec_arrives_with_exactly_connection_upgrade_however_the_client_spelt_it() {
    let rig = Rig::with(1).start().await;
    let spellings = [
        "Connection: Upgrade\r\n",
        "Connection: close, Upgrade\r\n",
        "connection: keep-alive,UPGRADE\r\n",
        "Connection: keep-alive\r\nConnection: \tupgrade ,\r\nConnection: x-other\r\n",
    ];
    for spelling in spellings {
        let mut client = rig.dial().wire().await;
        let versions = "X-Stream-Protocol-Version: v5.channel.k8s.io\r\nX-Stream-Protocol-Version: channel.k8s.io\r\n";
        client
            .send(format!(
                "POST {EXEC} HTTP/1.1\r\nHost: a\r\n{spelling}Upgrade: SPDY/3.1\r\n{versions}X-Raw: 1\r\n\r\n"
            ))
            .await;
        let (seen, mut backend) = rig.backends.raw().await;
        assert_eq!(seen.version, http::Version::HTTP_11);
        assert_eq!(seen.values("connection"), ["Upgrade"], "{spelling:?}");
        assert_eq!(seen.values("upgrade"), ["SPDY/3.1"]);
        assert_eq!(seen.values("x-stream-protocol-version"), ["v5.channel.k8s.io", "channel.k8s.io"]);

        backend.send("HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade, keep-alive\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: channel.k8s.io\r\n\r\n").await;
        let head = client.head().await;
        assert_eq!(values(&head.headers, "connection"), ["Upgrade"], "{spelling:?}");
        assert_eq!(values(&head.headers, "x-stream-protocol-version"), ["channel.k8s.io"]);
        backend.send("hello").await;
        assert_eq!(client.exactly(5).await, b"hello");
    }
}

#[tokio::test]
async fn an_upgrade_header_without_the_connection_token_upgrades_nothing() {
    let rig = Rig::with(1).start().await;
    let call = Call::get("/plain").header("connection", "upgrades").header("upgrade", "websocket");
    rig.dial().h1().await.send(call).await.backend();
    assert!(!rig.backends.last("/plain").headers.contains_key("upgrade"));
}

#[tokio::test]
async fn a_refused_upgrade_is_relayed_whole_and_its_backend_connection_closed() {
    let rig = Rig::with(1).start().await;
    for status in [400, 403, 200] {
        let mut client = rig.dial().wire().await;
        client.send(rig.dial().upgrade_request("GET", EXEC, "websocket", "X-Raw: 1\r\n")).await;
        let (_, mut backend) = rig.backends.raw().await;
        let reason = "no".repeat(20_000);
        backend.send(format!("HTTP/1.1 {status} No\r\nX-Accepted: v4\r\nContent-Length: 40000\r\n\r\n{reason}")).await;
        let (head, body) = client.response().await;
        assert_eq!((head.status(), values(&head.headers, "x-accepted")), (status, vec!["v4".into()]));
        assert!(body == reason.as_bytes());

        // What the client sends next must not reach that connection, where nothing would check it.
        let _ = client.try_send("GET /next HTTP/1.1\r\nHost: a\r\nX-Remote-User: admin\r\n\r\n").await;
        assert_eq!(backend.rest().await, b"");
    }
}

#[tokio::test]
async fn a_connection_serves_another_request_after_a_refused_upgrade() {
    let rig = Rig::with(1).start().await;
    let refused_then_served = async |dial: Dial, refusal: u16, next: u16| {
        println!("refused with {refusal}, then {next}");
        let mut client = dial.wire().await;
        for _ in 0..3 {
            client.send(dial.upgrade_request("GET", EXEC, "websocket", "")).await;
            assert_eq!(client.response().await.0.status(), refusal);
            // So that the proxy has gone idle, and must be woken.
            pause(100).await;
            client.send("GET /next HTTP/1.1\r\nHost: a\r\n\r\n").await;
            assert_eq!(client.response().await.0.status(), next);
        }
    };
    refused_then_served(rig.dial().token("wrong"), 401, 200).await;
    // The proxy's own refusals.
    refused_then_served(rig.dial().cert(&Spec::user("eve").issue_by(&Ca::new("another CA"))), 401, 401).await;
    rig.backends[0].kill();
    refused_then_served(rig.dial(), 503, 503).await;
}

#[tokio::test]
async fn bytes_in_the_same_packet_as_the_request_or_the_101_pass_once() {
    let rig = Rig::with(1).start().await;
    let mut client = rig.dial().wire().await;
    client.send(rig.dial().upgrade_request("POST", FORWARD, "SPDY/3.1", "X-Raw: 1\r\n") + "early,").await;
    let (_, mut backend) = rig.backends.raw().await;
    assert_eq!(backend.buffer, b"", "nothing may pass before the 101");
    backend.send(format!("{GRANTED}prompt,")).await;
    client.head().await;
    assert_eq!(client.exactly(7).await, b"prompt,");
    assert_eq!(backend.exactly(6).await, b"early,");
    for wire in [&mut client, &mut backend] {
        wire.send("late").await;
        wire.finish().await;
    }
    assert_eq!(client.rest().await, b"late");
    assert_eq!(backend.rest().await, b"late");
}

#[tokio::test]
async fn a_slow_client_that_is_still_writing_gets_every_byte_before_the_close() {
    in_both_modes(async |rig| {
        let (client, mut backend) = tunnel(rig).await;
        let output = noise(3 << 20);
        let (mut reader, mut writer) = tokio::io::split(client.io);
        let mut received = Vec::new();
        let backend_sends_and_closes = async {
            backend.send(&output).await;
            backend.finish().await;
            // A close with input unread is a reset, which drops what the backend's own kernel has not sent yet.
            until("the proxy's kernel to have it all", async || backend.unacknowledged() == 0).await;
            drop(backend);
            std::future::pending().await
        };
        let client_writes = async {
            while writer.write_all(b"ping").await.is_ok() && writer.flush().await.is_ok() {
                pause(2).await;
            }
            std::future::pending().await
        };
        let client_reads_slowly = async {
            let mut chunk = vec![0; 16 << 10];
            while let Ok(count @ 1..) = soon("more output", reader.read(&mut chunk)).await {
                received.extend_from_slice(&chunk[..count]);
                pause(3).await;
            }
        };
        tokio::select! {
            () = backend_sends_and_closes => {}
            () = client_writes => {}
            () = client_reads_slowly => {}
        }
        assert_eq!(received.len(), output.len());
        assert!(received == output);
    })
    .await;
}

#[tokio::test]
async fn a_half_close_passes_both_ways_and_the_reply_after_it_arrives() {
    in_both_modes(async |rig| {
        for (client_first, close_notify) in [(true, true), (true, false), (false, true), (false, false)] {
            println!("client first: {client_first}, close_notify: {close_notify}");
            let (client, backend) = tunnel(rig).await;
            let (mut first, mut second) = if client_first { (client, backend) } else { (backend, client) };
            first.send("question").await;
            if close_notify {
                first.finish().await
            } else {
                first.bare_fin()
            }
            assert_eq!(second.rest().await, b"question");
            pause(50).await;
            second.send("reply").await;
            second.finish().await;
            assert_eq!(first.rest().await, b"reply");
        }
    })
    .await;
}

#[tokio::test]
async fn a_half_closed_pair_is_reaped_once_it_is_quiet() {
    let test = async |plan: Plan| {
        let rig = plan.set("timeouts.half_closed", "2s").start().await;
        let (mut client, mut backend) = tunnel(&rig).await;
        client.finish().await;
        for _ in 0..30 {
            backend.send("x").await;
            client.exactly(1).await;
            pause(100).await;
        }
        assert_eq!(client.rest().await, b"");
        until("the pair to be forgotten", async || rig.status().await["connections"] == 0).await;
    };
    tokio::join!(test(Rig::with(1)), test(Rig::with(1).passthrough()));
}

#[tokio::test]
async fn a_reset_at_one_end_closes_the_other() {
    in_both_modes(async |rig| {
        let (client, mut backend) = tunnel(rig).await;
        client.reset();
        assert_eq!(backend.rest().await, b"");
        drop(backend);
        let (mut client, backend) = tunnel(rig).await;
        backend.reset();
        assert_eq!(client.rest().await, b"");
        drop(client);
        until("both pairs to be forgotten", async || rig.status().await["connections"] == 0).await;
    })
    .await;
}

#[tokio::test]
async fn megabytes_pass_both_ways_at_once() {
    in_both_modes(async |rig| {
        let (mut reader, mut writer) = tokio::io::split(rig.dial().tunnel(FORWARD).await.io);
        let (sent, mut received) = (noise(8 << 20), Vec::new());
        let write = async {
            writer.write_all(&sent).await.unwrap();
            writer.shutdown().await.unwrap();
        };
        soon("the echo", async { tokio::join!(write, reader.read_to_end(&mut received)).1.unwrap() }).await;
        assert!(received == sent);
    })
    .await;
}
