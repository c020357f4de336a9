use bytes::{Bytes, BytesMut};

use super::*;
use crate::k8s::spdy::{Frame, HeaderWriter};

const ERRORS: u32 = 3;
const SUCCESS: &[u8] = br#"{"metadata":{},"status":"Success"}"#;

fn tracker(upgrade: &str, header: &'static str, chosen: &str) -> Option<Tracker> {
    let fields = [("upgrade", upgrade), (header, chosen)];
    Tracker::new(&fields.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect())
}

fn spdy(frame: Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

fn websocket(first: u8, payload: &[u8]) -> Vec<u8> {
    let length = match payload.len() {
        short @ ..126 => vec![short as u8],
        medium @ 126..=0xffff => [&[126][..], &(medium as u16).to_be_bytes()].concat(),
        long => [&[127][..], &(long as u64).to_be_bytes()].concat(),
    };
    [&[first][..], &length, payload].concat()
}

/// An open exec, the frames of its output, and its final Status.
fn exec(over_spdy: bool, random: &mut fastrand::Rng) -> (Tracker, Vec<Vec<u8>>, Vec<u8>) {
    let noise = |random: &mut fastrand::Rng| vec![random.u8(..5); [0, 1, 125, 126, 70_000][random.usize(..5)]];
    if !over_spdy {
        let mut frames = vec![websocket(0x82, &[3])];
        for _ in 0..6 {
            let output = [&[1][..], &noise(random)].concat();
            let fragmented = [websocket(0x02, &output), websocket(0x89, b""), websocket(0x80, &[3, 3])];
            frames.extend(if random.bool() { vec![websocket(0x82, &output)] } else { fragmented.into() });
        }
        let status = websocket(0x82, &[&[3], SUCCESS].concat());
        return (tracker("websocket", "sec-websocket-protocol", "v5.channel.k8s.io").unwrap(), frames, status);
    }
    let (mut tracker, mut headers) =
        (tracker("SPDY/3.1", "x-stream-protocol-version", "v4.channel.k8s.io").unwrap(), HeaderWriter::new());
    let mut opening =
        spdy(Frame::SynStream { stream: 1, fin: false, block: headers.write(&[("streamtype", "stdout")]) });
    opening.extend(spdy(Frame::Data { stream: 1, fin: false, payload: noise(random).into() }));
    opening.extend(spdy(Frame::SynStream {
        stream: ERRORS,
        fin: false,
        block: headers.write(&[("streamtype", "error")]),
    }));
    assert_eq!(upload(&mut tracker, &opening, random), opening);
    let reply = spdy(Frame::SynReply { stream: ERRORS, fin: false, block: Bytes::from_static(b"x") });
    assert_eq!(tracker.backend_sent(&reply).whole, reply.len());
    let frames = (0..6).map(|_| spdy(Frame::Data { stream: 1, fin: false, payload: noise(random).into() }));
    (tracker, frames.collect(), spdy(Frame::Data { stream: ERRORS, fin: false, payload: Bytes::from_static(SUCCESS) }))
}

/// What went on to the backend.
fn upload(tracker: &mut Tracker, stream: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let (mut held, mut passed) = (Vec::new(), Vec::new());
    for piece in stream.chunks(random.usize(1..40)) {
        held.extend(piece);
        while let scan @ (ClientScan { passed: 1.., .. } | ClientScan { answered: 1.., .. }) =
            tracker.client_sent(&held)
        {
            passed.extend(held.drain(..scan.passed + scan.answered).take(scan.passed));
        }
    }
    passed
}

/// How much of the stream went on to the client.
fn feed(tracker: &mut Tracker, stream: &[u8], random: &mut fastrand::Rng) -> usize {
    let (mut released, mut arrived) = (0, 0);
    while arrived < stream.len() {
        let largest = [5, 40_000][random.usize(..2)];
        arrived = stream.len().min(arrived + random.usize(1..largest));
        released += tracker.backend_sent(&stream[released..arrived]).whole;
    }
    released
}

#[test]
fn a_cut_anywhere_leaves_whole_frames_and_a_failure_unless_the_status_came() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut tracker, mut frames, status) = exec(seed % 2 == 0, &mut random);
        frames.push(status);
        let stream = frames.concat();
        let cut = if seed % 5 == 0 { stream.len() - random.usize(..40) } else { random.usize(..stream.len()) };
        let released = feed(&mut tracker, &stream[..cut], &mut random);
        let ends = frames.iter().scan(0, |end, frame| Some(*end + frame.len()).inspect(|next| *end = *next));
        assert_eq!(released, ends.filter(|end| *end <= cut).last().unwrap_or(0), "seed {seed}");
        assert_eq!(tracker.failure("lost").is_some(), cut < stream.len(), "seed {seed}");
    }
}

#[test]
fn the_failure_goes_to_the_stream_that_was_opened_for_errors() {
    let (mut tracker, ..) = exec(true, &mut fastrand::Rng::with_seed(1));
    let frame = Frame::decode(&mut BytesMut::from(&tracker.failure("lost").unwrap()[..])).unwrap();
    let Some(Frame::Data { stream: ERRORS, payload, .. }) = frame else { panic!("{frame:?}") };
    let status: serde_json::Value = serde_json::from_slice(&payload).unwrap();
    assert_eq!((&status["status"], &status["message"]), (&"Failure".into(), &"apilb: lost".into()));
}

#[test]
fn an_unfinished_websocket_message_is_closed_before_the_failure() {
    let (mut tracker, ..) = exec(false, &mut fastrand::Rng::with_seed(1));
    tracker.backend_sent(&websocket(0x02, &[1, b'a']));
    let status = [&[3][..], &status::failure(StatusCode::BAD_GATEWAY, "lost", None)].concat();
    assert_eq!(tracker.failure("lost").unwrap(), [websocket(0x80, b""), websocket(0x82, &status)].concat());
}

#[test]
fn an_orderly_goodbye_without_a_status_is_a_failure_too() {
    let goodbyes = [
        (true, spdy(Frame::GoAway { last_stream: 3, status: 0 })),
        (true, spdy(Frame::Reset { stream: ERRORS, status: 5 })),
        (true, spdy(Frame::Data { stream: ERRORS, fin: true, payload: Bytes::new() })),
        (false, websocket(0x88, &[3, 0xe8])),
    ];
    for (over_spdy, goodbye) in goodbyes {
        let (mut tracker, frames, _) = exec(over_spdy, &mut fastrand::Rng::with_seed(1));
        assert_eq!(
            tracker.backend_sent(&[frames.concat(), goodbye.clone()].concat()),
            Scan { whole: frames.concat().len(), failed: true }
        );
        let (mut tracker, _, status) = exec(over_spdy, &mut fastrand::Rng::with_seed(1));
        assert!(!tracker.backend_sent(&[status, goodbye].concat()).failed);
    }
}

#[test]
fn a_frame_past_the_limit_is_relayed_and_nothing_is_put_inside_it() {
    let frame = websocket(0x82, &vec![1; FRAME_LIMIT + 1]);
    for cut in [frame.len() - 1, frame.len()] {
        let (mut tracker, ..) = exec(false, &mut fastrand::Rng::with_seed(1));
        assert_eq!(feed(&mut tracker, &frame[..cut], &mut fastrand::Rng::with_seed(2)), cut);
        assert_eq!(tracker.failure("lost").is_some(), cut == frame.len());
    }
}

#[test]
fn protocols_with_no_status_on_success_are_left_alone() {
    assert!(tracker("SPDY/3.1", "x-stream-protocol-version", "v3.channel.k8s.io").is_none());
    assert!(tracker("websocket", "sec-websocket-protocol", "v4.base64.channel.k8s.io").is_none());
}

#[test]
fn a_ping_reaches_only_a_backend_that_has_been_quiet_and_is_otherwise_answered() {
    for seed in 0..300 {
        let (mut random, over_spdy) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let (mut tracker, output, _) = exec(over_spdy, &mut random);
        let (ping, pong) = match over_spdy {
            true => (spdy(Frame::Ping { id: 7 }), spdy(Frame::Ping { id: 7 })),
            false => (vec![0x89, 0x82, 1, 2, 3, 4, b'h' ^ 1, b'i' ^ 2], websocket(0x8a, b"hi")),
        };
        // Input that looks like a ping is not one.
        let input = match over_spdy {
            true => spdy(Frame::Data { stream: 1, fin: false, payload: ping.clone().into() }),
            false => [&[0x82, 0x88, 0, 0, 0, 0][..], &ping].concat(),
        };
        feed(&mut tracker, &output.concat(), &mut random);
        let sent = [&input[..], &ping, &input].concat();
        assert_eq!(upload(&mut tracker, &sent, &mut random), input.repeat(2), "seed {seed}");
        assert_eq!((tracker.take_pongs(), tracker.take_activity()), (pong.clone(), true));

        assert_eq!(upload(&mut tracker, &ping, &mut random), ping);
        feed(&mut tracker, &pong, &mut random);
        assert_eq!((tracker.take_pongs(), tracker.take_activity()), (Vec::new(), false));

        tracker.set_backlogged(true);
        assert!(upload(&mut tracker, &ping.repeat(3), &mut random).is_empty());
        upload(&mut tracker, &ping.repeat(1000), &mut random);
        assert!(tracker.take_pongs().len() < MAX_PONG_BYTES + pong.len());
    }
}

#[test]
fn the_exit_code_is_read_from_the_status() {
    let exit_3 = br#"{"status":"Failure","details":{"causes":[{"reason":"ExitCode","message":"3"}]}}"#;
    for (status, exit_code) in [(SUCCESS, Some(0)), (exit_3, Some(3)), (br#"{"status":"Failure"}"#, None)] {
        let (mut tracker, ..) = exec(false, &mut fastrand::Rng::with_seed(1));
        tracker.backend_sent(&websocket(0x82, &[&[3], status].concat()));
        assert_eq!(tracker.ending(), Ending::Finished { exit_code });
    }
}
