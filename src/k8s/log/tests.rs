use bytes::Bytes;
use http::Method;

use super::*;
use crate::k8s::request::RequestInfo;

const LOG: &str = "/api/v1/namespaces/a/pods/b/log";

fn query(target: &str) -> Option<LogQuery> {
    let uri = target.parse().unwrap();
    LogQuery::of(&RequestInfo::new(&Method::GET, &uri, false), &uri)
}

fn cursor(more: &str) -> LogCursor {
    LogCursor::new(query(&format!("{LOG}?follow=true{more}")).unwrap())
}

/// Each line is a second and a text, as in `3 a`.
fn stamped(lines: &[&str]) -> Block {
    let lines = lines.iter().map(|line| format!("2026-01-01T00:00:0{}.000000000Z{}\n", &line[..1], &line[1..]));
    BlockReader::default().push(lines.collect::<String>().into()).unwrap()
}

fn relay(mut cursor: LogCursor, log: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let (mut reader, mut output) = (BlockReader::default(), Vec::new());
    for chunk in log.chunks(random.usize(1..100)) {
        output.extend(reader.push(Bytes::copy_from_slice(chunk)).map(|block| cursor.follow(block).unwrap()));
    }
    output.push(reader.unfinished());
    output.concat()
}

#[test]
fn only_a_followed_log_that_can_be_resumed_is_touched() {
    assert!(query(&format!("{LOG}?follow=1&container=c&stream=All&previous=false")).is_some());
    for more in ["", "follow=false", "follow=1&limitBytes=9", "follow=1&previous=true", "follow=1&stream=Stderr"] {
        assert!(query(&format!("{LOG}?{more}")).is_none(), "{more}");
    }
    assert!(query("/apis/x.io/v1/namespaces/a/pods/b/log?follow=1").is_none());
}

#[test]
fn a_resumed_log_keeps_its_container_and_its_fixed_time() {
    let uri = "/l?container=c&follow=true&sinceSeconds=5&sinceTime=T&tailLines=1&timestamps=false".parse().unwrap();
    assert_eq!(
        Window::Lines(7).uri(&uri).unwrap(),
        "/l?container=c&follow=true&sinceTime=T&timestamps=true&tailLines=7"
    );
}

#[test]
fn only_the_added_timestamps_are_taken_out_however_the_log_is_split() {
    let stamps = [
        "2026-01-01T00:00:00.000000001Z ",
        "2026-01-01T05:30:00.000000002+05:30 ",
        "2026-01-01T00:00:00.12345Z ",
        "2026-01-01T00:00:01Z ",
    ];
    let texts =
        [stamps[0], "2026-01-01T00:00:00Z b\n", "\n", "abZ \r\n", "\u{ff}\0\n", "2026-13-01T00:00:00.000000001Z c\n"];
    for seed in 0..1000 {
        let (mut random, mut log, mut plain) = (fastrand::Rng::with_seed(seed), String::new(), String::new());
        for _ in 0..6 {
            let text = random.choice(texts).unwrap();
            // The kubelet's own errors have no timestamp.
            if plain.is_empty() {
                log += random.choice(&stamps[..2]).unwrap();
            } else if plain.ends_with('\n') && (texts[..2].contains(&text) || random.u8(..5) > 0) {
                log += random.choice(stamps).unwrap();
            }
            (log, plain) = (log + text, plain + text);
        }
        (log, plain) = (log + "2026-", plain + "2026-");
        assert_eq!(relay(cursor(""), log.as_bytes(), &mut random), plain.as_bytes(), "seed {seed}");
        assert_eq!(relay(cursor("&timestamps=1"), log.as_bytes(), &mut random), log.as_bytes(), "seed {seed}");
    }
}

#[test]
fn a_lines_time_is_the_same_whatever_line_came_before_it() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut line = |_| {
        let (minute, second, places) = (random.u8(..2), random.u8(..60), random.choice([3, 9, 9, 9]).unwrap());
        let (fraction, zone) =
            (random.u32(..10_u32.pow(places as u32)), random.choice(["Z", "Z", "-01:00", "+01:00"]).unwrap());
        format!("2026-01-01T00:0{minute}:{second:02}.{fraction:0places$}{zone} text\n")
    };
    let mut lines: Vec<_> = (0..2000).map(&mut line).collect();
    // Each ASCII byte in each place of the seconds, after a line of the same minute.
    for (at, byte) in (17..29).flat_map(|at| (b' '..=127).map(move |byte| (at, byte))) {
        let good = "2026-01-01T00:00:09.876543210Z text\n";
        lines.extend([good.into(), format!("{}{}{}", &good[..at], byte as char, &good[at + 1..])]);
    }
    let times = |text: &String| -> Vec<_> {
        let block = BlockReader::default().push(text.clone().into()).unwrap();
        block.segments().map(|segment| segment.time).collect()
    };
    assert!(times(&lines.concat()) == lines.iter().flat_map(times).collect::<Vec<_>>());
}

#[test]
fn the_place_is_found_only_after_the_same_bytes_and_with_lines_before_them() {
    let mut client = cursor("");
    client.follow(stamped(&["1 a", "3 a", "2 a", "3 a"])).unwrap();
    let search =
        |window, lines: &[&str]| match Seeker::new(&mut client.anchor().unwrap(), window).advance(&stamped(lines)) {
            Search::Found(rest) => format!("{:?}", rest.map(|rest| cursor("").follow(rest).unwrap())),
            other => format!("{other:?}"),
        };
    assert_eq!(search(Window::Lines(9), &["1 a", "3 a", "2 a", "3 a", "3 b"]), r#"Some(b"b\n")"#);
    assert_eq!(search(Window::Whole, &["3 a", "2 a", "3 a"]), "None");
    assert_eq!(search(Window::Whole, &["3 a", "2 a"]), "Unfinished");
    assert_eq!(search(Window::Lines(9), &["3 a", "2 a", "3 a"]), "Missing");
    assert_eq!(search(Window::Whole, &["3 a", "2 b", "3 a"]), "Missing");
    assert_eq!(search(Window::Whole, &["4 a"]), "Missing");
}

#[test]
fn a_tail_that_began_among_identical_lines_is_not_guessed() {
    for (had, next, is_sure) in [(&["3 a"][..], "3 a", false), (&["3 a"], "4 a", true), (&["1 a", "3 a"], "3 a", true)]
    {
        let mut client = cursor("&tailLines=2");
        client.follow(stamped(had)).unwrap();
        client.note_move(client.anchor().unwrap());
        assert_eq!(client.follow(stamped(&[next])), if is_sure { Ok("a\n".into()) } else { Err(Misread::Ambiguous) });
    }
}

#[test]
fn a_rotated_file_that_opens_with_the_clients_last_line_may_open_with_its_twin() {
    for (next, expected) in [("4 a", Ok("a\n".into())), ("3 a", Err(Misread::Ambiguous))] {
        let mut client = cursor("");
        client.follow(stamped(&["1 a", "3 a"])).unwrap();
        let mut anchor = client.anchor().unwrap();
        assert!(matches!(Seeker::new(&mut anchor, Window::Whole).advance(&stamped(&["3 a"])), Search::Found(None)));
        client.note_move(anchor);
        assert_eq!(client.follow(stamped(&[next])), expected);
    }
}
