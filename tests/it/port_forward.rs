//! A port-forward outlives its backend, but only as its user, and only to its own pod.

use std::sync::{Arc, Mutex};

use crate::support::exec::*;
use crate::support::*;
use serde_json::{Value, json};

const POD: &str = "/api/v1/namespaces/default/pods/box";
const PROTOCOL: &str = "X-Stream-Protocol-Version: portforward.k8s.io\r\n";
const SYN_STREAM: u32 = 0x8003_0001;
const SYN_REPLY: u32 = 0x8003_0002;
const RST_STREAM: u32 = 0x8003_0003;
const GOAWAY: u32 = 0x8003_0007;

/// What the backends say now: the pod's UID, and the code for a request to forward ports, if that is not 101.
type Facts = Arc<Mutex<(&'static str, Option<u16>)>>;

/// One end of a SPDY session.
struct End {
    wire: Wire,
    spdy: Spdy,
}

impl End {
    /// The next frame's first word, whether it has FIN, and its payload.
    async fn frame(&mut self) -> (u32, bool, Vec<u8>) {
        let head = self.wire.exactly(8).await;
        let payload = self.wire.exactly(u32::from_be_bytes([0, head[5], head[6], head[7]]) as usize).await;
        (u32::from_be_bytes(head[..4].try_into().unwrap()), head[4] == 1, payload)
    }

    async fn expect(&mut self, kind: u32, stream: u32) {
        let (first, _, payload) = self.frame().await;
        assert_eq!((first, &payload[..4]), (kind, &stream.to_be_bytes()[..]));
    }

    async fn open(&mut self, stream: u32) {
        self.wire.send(self.spdy.open_stream(stream, if stream % 4 == 1 { "error" } else { "data" })).await;
    }

    async fn accept(&mut self, stream: u32) {
        self.expect(SYN_STREAM, stream).await;
        self.wire.send(self.spdy.accept_stream(stream)).await;
    }

    /// Opens the streams `errors` and `errors + 2`.
    async fn connect(&mut self, backend: &mut End, errors: u32) {
        for stream in [errors, errors + 2] {
            self.open(stream).await;
            backend.accept(stream).await;
            self.expect(SYN_REPLY, stream).await;
        }
        self.assert_carries(backend, errors + 2).await;
    }

    async fn assert_carries(&mut self, backend: &mut End, stream: u32) {
        self.wire.send(spdy_data(stream, false, b"up")).await;
        assert_eq!(backend.frame().await, (stream, false, b"up".into()));
        backend.wire.send(spdy_data(stream, false, b"down")).await;
        assert_eq!(self.frame().await, (stream, false, b"down".into()));
    }
}

async fn start(backends: usize) -> (Rig, Facts) {
    let facts = Facts::new(Mutex::new(("first", None)));
    let shared = facts.clone();
    let script = move |seen: &Seen| match *shared.lock().unwrap() {
        (uid, _) if seen.path() == POD => Some(Reply::with(200, &[], json!({"metadata": {"uid": uid}}).to_string())),
        (_, Some(code)) if seen.path().ends_with("/portforward") => Some(Reply::status(code, "No", "no")),
        _ => None,
    };
    (Rig::with(backends).impatient_probes().behave(|mock| mock.script(script.clone())).start().await, facts)
}

/// Answers the next request to forward ports, which must be alice's.
async fn accept(rig: &Rig) -> (End, usize) {
    let (seen, mut wire) = rig.backends.raw().await;
    assert_eq!((seen.username(), seen.method.as_str()), ("alice", "POST"));
    wire.send(format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n{PROTOCOL}\r\n"
    ))
    .await;
    (End { wire, spdy: Spdy::default() }, seen.backend)
}

/// The client's end, the backend's, and that backend's number.
async fn forward(rig: &Rig) -> (End, End, usize) {
    let (dial, target) = (rig.dial().cert(&Spec::user("alice").issue()), format!("{POD}/portforward"));
    let mut wire = dial.wire().await;
    wire.send(dial.upgrade_request("POST", &target, "SPDY/3.1", &format!("{PROTOCOL}X-Raw: 1\r\n"))).await;
    let (backend, home) = accept(rig).await;
    assert_eq!(wire.head().await.status(), 101);
    until("the pod is identified", async || rig.backends.seen(POD).iter().any(|seen| seen.path() == POD)).await;
    (End { wire, spdy: Spdy::default() }, backend, home)
}

#[tokio::test]
async fn after_a_crash_open_connections_close_and_unanswered_and_later_ones_work() {
    let (rig, _) = start(2).await;
    let (mut client, mut old, home) = forward(&rig).await;
    client.connect(&mut old, 1).await;
    client.open(5).await;
    old.expect(SYN_STREAM, 5).await;
    old.wire.reset();
    assert_eq!(client.frame().await, (1, true, Vec::new()));
    client.expect(RST_STREAM, 3).await;

    let (mut new, elsewhere) = accept(&rig).await;
    assert_ne!(elsewhere, home);
    new.accept(5).await;
    client.expect(SYN_REPLY, 5).await;
    client.open(7).await;
    new.accept(7).await;
    client.expect(SYN_REPLY, 7).await;
    client.assert_carries(&mut new, 7).await;
    assert_eq!(rig.logged(&["lost its apiserver"]).await["connections"], 1);
    assert_ne!(rig.logged(&["stream moved"]).await["audit_id"], rig.logged(&["stream started"]).await["audit_id"]);
}

#[tokio::test]
async fn it_leaves_a_frozen_backend_and_waits_for_a_lone_one_to_come_back() {
    let (rig, _) = start(2).await;
    let (mut client, _frozen, home) = forward(&rig).await;
    rig.backends[home].freeze();
    let (mut new, _) = accept(&rig).await;
    rig.logged(&["stream moved"]).await;
    client.connect(&mut new, 1).await;

    let (rig, facts) = start(1).await;
    let (mut client, old, _) = forward(&rig).await;
    facts.lock().unwrap().1 = Some(503);
    old.wire.reset();
    until("it has tried twice", async || rig.backends.seen("/portforward").len() > 2).await;
    let ping = control(6, &[0, 0, 0, 1]);
    client.wire.send(&ping).await;
    assert_eq!(client.wire.exactly(ping.len()).await, ping);
    facts.lock().unwrap().1 = None;
    let (mut new, _) = accept(&rig).await;
    assert_eq!(new.wire.exactly(ping.len()).await, ping);
    client.connect(&mut new, 1).await;
}

#[tokio::test]
async fn a_drain_moves_new_connections_and_lets_open_ones_finish() {
    let (rig, _) = start(2).await;
    let (mut client, mut old, home) = forward(&rig).await;
    client.connect(&mut old, 1).await;
    rig.control(&["drain", &rig.name_of(home)]).await.success();
    let (mut new, _) = accept(&rig).await;
    rig.logged(&["stream moved", "leaving"]).await;
    client.connect(&mut new, 5).await;
    client.assert_carries(&mut old, 3).await;
    assert_eq!(rig.control(&["streams"]).await.stdout.matches("portforward").count(), 1);

    let ends = [spdy_data(1, true, b""), spdy_data(3, true, b"")].concat();
    client.wire.send(&ends).await;
    old.wire.send(&ends).await;
    assert_eq!(old.wire.rest().await, ends);
    rig.control(&["drain", &rig.name_of(home), "--wait"]).await.success();
}

#[tokio::test]
async fn one_that_is_refused_or_finds_another_pod_stays_in_a_drain_and_ends_with_its_backend() {
    for (change, why) in
        [(("first", Some(401)), "401"), (("first", Some(403)), "403"), (("second", None), "pod is gone")]
    {
        let (rig, facts) = start(2).await;
        let (mut client, mut old, home) = forward(&rig).await;
        *facts.lock().unwrap() = change;
        let assert_unused = async || {
            if change.1.is_none() {
                assert_eq!(accept(&rig).await.0.wire.rest().await, b"");
            }
        };
        rig.control(&["drain", &rig.name_of(home)]).await.success();
        assert_unused().await;
        rig.logged(&["cannot move, and stays", why]).await;
        client.connect(&mut old, 1).await;

        old.wire.reset();
        client.open(5).await;
        assert_unused().await;
        client.wire.rest().await;
        rig.logged(&["port-forward ends", why]).await;
    }
}

#[tokio::test]
async fn a_pods_reset_is_kept_from_the_client_and_a_link_that_it_may_block_is_replaced() {
    let (rig, _) = start(1).await;
    let (mut client, mut old, _) = forward(&rig).await;
    client.connect(&mut old, 1).await;
    old.wire.send(spdy_data(1, true, b"read: connection reset by peer")).await;
    assert_eq!(client.frame().await, (1, true, Vec::new()));
    client.open(5).await;
    let (mut new, _) = accept(&rig).await;
    new.accept(5).await;
    client.expect(SYN_REPLY, 5).await;
    new.wire.send(spdy_data(5, true, b"connect: connection refused")).await;
    assert_eq!(client.frame().await.2, b"connect: connection refused");
}

#[tokio::test]
async fn close_tells_an_open_connection_why() {
    let (rig, _) = start(1).await;
    let (mut client, mut backend, _) = forward(&rig).await;
    client.connect(&mut backend, 1).await;
    let listed: Value = serde_json::from_str(&rig.control(&["streams", "--json"]).await.stdout).unwrap();
    rig.control(&["close", listed["streams"][0]["id"].as_str().unwrap()]).await.success();
    assert_eq!(client.frame().await, (1, true, b"apilb: the load balancer's operator closed the stream".into()));
    client.expect(RST_STREAM, 3).await;
    assert_eq!((client.frame().await.0, backend.wire.rest().await), (GOAWAY, Vec::new()));
}

#[tokio::test]
async fn a_flood_of_pings_ends_in_a_goaway() {
    let (rig, _) = start(1).await;
    let (mut client, _backend, _) = forward(&rig).await;
    client.wire.send(control(6, &[0, 0, 0, 1]).repeat(5000)).await;
    while client.frame().await.0 != GOAWAY {}
    rig.logged(&["port-forward ends", "flood of pings"]).await;
}

#[tokio::test]
async fn peers_that_speak_no_spdy_after_all_are_relayed_untouched() {
    let (rig, _) = start(1).await;
    for client_first in [true, false] {
        let (client, backend, _) = forward(&rig).await;
        let (mut first, mut second) =
            if client_first { (client.wire, backend.wire) } else { (backend.wire, client.wire) };
        first.send(b"\x80").await;
        first.send(b"hello").await;
        assert_eq!(second.exactly(6).await, b"\x80hello");
        second.send(b"again").await;
        assert_eq!(first.exactly(5).await, b"again");
    }
}

#[tokio::test]
async fn what_a_client_sent_before_it_left_still_arrives() {
    let (rig, _) = start(1).await;
    let (mut client, mut backend, _) = forward(&rig).await;
    client.connect(&mut backend, 1).await;
    let upload = noise(12 << 20);
    let (received, ()) = tokio::join!(backend.wire.rest(), async {
        client.wire.send(spdy_data(3, true, &upload)).await;
        client.wire.finish().await;
    });
    assert!(Vec::from_iter(spdy_frames(&received).into_iter().flat_map(|(_, bytes)| bytes)) == upload);
}
