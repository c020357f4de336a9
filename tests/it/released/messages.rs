//! The control socket and the handover, where either end may be the release. The tests play the release's part.

use super::fixture::{self, assert_has_fields, assert_has_lines};
use crate::support::*;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

/// Of the handover's packets.
const RELEASED_FIELDS: [&str; 7] = ["address", "owner", "pool", "backend", "who", "unless_from", "until"];

/// A connection that carries one JSON value a line.
struct JsonLines(BufReader<UnixStream>);

impl JsonLines {
    async fn send(&mut self, line: impl std::fmt::Display) {
        self.0.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    async fn receive(&mut self) -> Value {
        let mut line = String::new();
        soon("a line", self.0.read_line(&mut line)).await.unwrap();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line:?}"))
    }
}

/// Each command's words, with the request that it sends.
fn requests(backend: &str) -> Vec<(String, Value)> {
    let text = fixture::read("control-requests.txt").replace("BACKEND", backend);
    let pairs = text.lines().map(|line| line.split_once(" => ").unwrap());
    pairs.map(|(words, request)| (words.to_owned(), serde_json::from_str(request).unwrap())).collect()
}

#[tokio::test]
async fn a_process_answers_the_released_commands() {
    let (rig, _exec, home) = super::exec_on_one_of_two().await;
    let mut answers = Vec::new();
    for (_, request) in requests(&rig.backends[home].address.to_string()) {
        let mut socket = JsonLines(BufReader::new(UnixStream::connect(rig.files.path("apilb.sock")).await.unwrap()));
        socket.send(request).await;
        answers.push(socket.receive().await);
    }
    // The test ends the processes that it has seen in the log.
    until("the successor's log", async || answers.last().unwrap()["Ok"] == rig.pid()).await;
    assert_has_fields("control-answers.json", &answers.into());
}

#[tokio::test]
async fn the_commands_operate_a_released_process() {
    for (index, (words, request)) in requests("192.0.2.11:6443").into_iter().enumerate() {
        let files = Files::default();
        let listener = UnixListener::bind(files.path("apilb.sock")).unwrap();
        let answer = fixture::json("control-answers.json")[index].take();
        let process = async {
            let mut socket = JsonLines(BufReader::new(soon("the command", listener.accept()).await.unwrap().0));
            // `handover` goes on to ask the new process for its status, and must succeed without an answer.
            drop(listener);
            let sent = socket.receive().await;
            for (field, value) in request.as_object().unwrap() {
                assert_eq!(&sent[field], value, "`{words}` sent {sent}");
            }
            socket.send(&answer).await;
        };
        let arguments: Vec<_> = words.split(' ').chain(["--socket", "apilb.sock"]).collect();
        match (tokio::join!(files.apilb(&arguments), process).0, answer["Err"].as_str()) {
            (outcome, None) => drop(outcome.success()),
            (outcome, Some(error)) => assert!(outcome.code == Some(1) && outcome.says(error), "{outcome:#?}"),
        }
    }
}

/// One listener with a fixed port and a free one, since the handover names the two differently.
fn plan(port: &Port) -> Plan {
    Rig::with(2).set("listeners.api.address", json!([port.address, "127.0.0.1:0"]))
}

#[tokio::test]
async fn a_process_hands_over_to_the_release() {
    let port = Port::reserve("127.0.0.1:0");
    let rig = plan(&port).start().await;
    rig.control(&["drain", &rig.name_of(0)]).await.success();
    rig.control(&["block", "user:eve"]).await.success();
    // The successor gets the arguments `run ...`, so a shell reads the file `run`. dd reads one packet.
    let listen = r#"until [ "$p" = '"done"' ]; do p=$(dd bs=64k count=1) && echo "$p" >>packets || exit; done"#;
    let hand_over = async |answer: &str| {
        rig.files.write("run", format!("[ -n \"$APILB_HANDOVER\" ] || exit\n{listen}\nprintf '{answer}' >&0\n"));
        rig.control(&["handover", "--binary", "/bin/sh"]).await
    };
    let refused = hand_over(r#"{"failed":"the reason"}"#).await;
    assert!(refused.code == Some(1) && refused.says("the reason"), "{refused:#?}");
    hand_over(r#""serving""#).await.success();

    let packets = std::fs::read_to_string(rig.files.path("packets")).unwrap();
    let packets = packets.lines().map(|packet| {
        let mut packet = serde_json::from_str::<Value>(packet).unwrap();
        // The release ignores fields that it does not know.
        let fields = packet.as_object_mut().and_then(|packet| packet.values_mut().next()?.as_object_mut());
        fields.into_iter().for_each(|fields| fields.retain(|name, _| RELEASED_FIELDS.contains(&name.as_str())));
        let packet = packet.to_string().replace(&port.address.to_string(), "LISTENER");
        packet
            .replace(&rig.backends[0].address.to_string(), "BACKEND")
            .replace(rig.files.path("").to_str().unwrap(), "")
    });
    assert_has_lines("handover.txt", packets);
}

/// A successor's command, and the predecessor's end of its standard input.
fn successor() -> (std::process::Command, Socket) {
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = std::process::Command::new(binary());
    command.args(["run", "--log-format", "json", "--config", "apilb.toml"]);
    command.env("APILB_HANDOVER", "1").stdin(OwnedFd::from(theirs));
    (command, ours)
}

fn send_packet(channel: &Socket, packet: &str, socket: Option<OwnedFd>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptor) = (SendAncillaryBuffer::new(&mut space), socket.as_ref().map(AsFd::as_fd));
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    sendmsg(channel, &[IoSlice::new(packet.as_bytes())], &mut control, SendFlags::empty()).unwrap();
}

fn receive_packet(mut channel: &Socket) -> Value {
    let mut packet = vec![0; 1 << 16];
    let length = channel.read(&mut packet).unwrap();
    serde_json::from_slice(&packet[..length]).unwrap()
}

#[tokio::test]
async fn a_process_takes_over_from_the_release() {
    let [fixed, free, admin] = [(); 3].map(|()| Port::reserve("127.0.0.1:0"));
    let Plan { backends, files, settings, .. } = plan(&fixed);
    files.write("apilb.toml", settings.text());
    let backend = backends[0].address.to_string();
    let control = UnixListener::bind(files.path("apilb.sock")).unwrap().into_std().unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut sockets: Vec<(&str, OwnedFd)> = vec![
        ("LISTENER", fixed.listen().into()),
        (r#""api/1""#, free.listen().into()),
        (r#""/0""#, admin.listen().into()),
        ("control", control.into()),
        (r#""line""#, theirs.into_std().unwrap().into()),
    ];
    let ((command, channel), packets) = (successor(), fixture::read("handover.txt"));
    for packet in packets.lines().filter(|packet| *packet != r#""done""#).chain([r#""done""#]) {
        let socket = sockets.extract_if(.., |(mark, _)| packet.contains(*mark)).next().map(|(_, socket)| socket);
        let packet = packet.replace("LISTENER", &fixed.address.to_string()).replace("BACKEND", &backend);
        send_packet(&channel, &packet, socket);
    }
    assert!(sockets.is_empty());
    let proxy = Proxy::spawn_with_input(files, command).await;
    assert_eq!(receive_packet(&channel), "serving");

    assert_eq!((proxy.address("api"), proxy.admin_address()), (free.address, admin.address));
    Dial::to(fixed.address).h2().await;
    assert_eq!(proxy.backend_status(backends[0].address).await["drained"], true);

    assert_eq!(proxy.status().await["blocks"][0]["who"], "user:eve");

    // It tells its predecessor the access rules, and asks it what is open there.
    let mut line = JsonLines(BufReader::new(ours));
    assert_has_fields("control-rules.json", &line.receive().await);
    line.send(json!({"Ok": {"ended": 0, "warnings": [], "pending": false}})).await;
    let predecessor = async {
        let mut asked = line.receive().await;
        while asked["command"] == "status" {
            line.send(json!({"Err": "an earlier apilb process does not know this request"})).await;
            asked = line.receive().await;
        }
        let asked = json!([asked["command"], asked["pool"], asked["backend"], asked["drained"]]);
        assert_eq!(asked, json!(["backend", "api", backend, true]));
        let answers = fixture::json("control-answers.json");
        line.send(answers.as_array().unwrap().iter().find(|answer| answer["Ok"]["open"] == 1).unwrap()).await;
    };
    let drain = ["drain", &format!("api/{backend}")];
    let outcome = tokio::join!(proxy.control(&drain), predecessor).0.success();
    assert!(outcome.says("1 tunnel") && outcome.says("alice"), "{outcome:#?}");
}

#[test]
fn a_process_that_cannot_start_tells_the_release_why() {
    let (files, (mut command, channel)) = (Files::default(), successor());
    files.write("apilb.toml", "nonsense_key = 1\n");
    send_packet(&channel, r#""done""#, None);
    assert!(!command.current_dir(files.path("")).output().unwrap().status.success());
    assert!(receive_packet(&channel)["failed"].as_str().unwrap().contains("nonsense_key"));
}
