//! `kubectl logs -f` outlives its backend: each byte once and in order, or else a cut.

use crate::support::*;

const LOG: &str = "/api/v1/namespaces/a/pods/b/log?container=c&follow=true";
const TEXT: [(&str, &str); 1] = [("content-type", "text/plain")];

fn line(second: u8, text: &str) -> String {
    format!("2026-01-01T00:00:{second:02}.000000000Z {text}")
}

#[tokio::test]
async fn a_log_goes_on_inside_a_line_after_a_drain_and_after_a_crash() {
    let rig = Rig::with(3).start().await;
    let (mut log, feed) = rig.held_stream(&rig.client().await, &format!("{LOG}&sinceSeconds=9"), "text/plain").await;
    let first = rig.backends.last("/log");
    assert_eq!(first.target, format!("{LOG}&sinceSeconds=9&timestamps=true"));
    let mut file = line(1, "same\n") + &line(5, "same\n") + &line(5, "sa");
    feed.send(file.clone()).await;
    assert_eq!(log.exactly(12).await, b"same\nsame\nsa");

    rig.control(&["drain", &rig.name_of(first.backend)]).await.success();
    let mut feeds = vec![feed];
    for reason in ["leaving", "cut"] {
        let mut moved = rig.backends.held().await;
        assert_eq!(
            (&*moved.seen.target, moved.seen.username()),
            (&*format!("{LOG}&timestamps=true&tailLines=200"), "tester")
        );
        file += &format!("me\n{}", line(5, "sa"));
        let feed = moved.stream(&TEXT);
        feed.send(file.clone()).await;
        assert_eq!(log.exactly(5).await, b"me\nsa");
        assert_eq!(rig.metric(&format!("apilb_log_moves_total{{reason=\"{reason}\"}}")).await, 1.0);
        soon("the old log to close", feeds.last().unwrap().closed()).await;
        feeds.push(feed);
        if reason == "leaving" {
            rig.backends[moved.seen.backend].kill();
        }
    }
    drop(feeds);
    assert_eq!(log.rest().await.unwrap(), b"");
}

#[tokio::test]
async fn a_log_whose_file_was_replaced_is_cut_and_counted() {
    let rig = Rig::with(2).start().await;
    let (mut log, feed) = rig.held_stream(&rig.client().await, &format!("{LOG}&timestamps=true"), "text/plain").await;
    let old = line(1, "same\n");
    feed.send(old.clone()).await;
    assert_eq!(log.exactly(old.len()).await, old.as_bytes());
    for backend in rig.backends.iter() {
        backend.behave(|mock| {
            mock.script(|seen| seen.query("follow").map(|_| Reply::with(200, &TEXT, line(9, "same\n"))))
        });
    }
    feed.abort().await;
    assert!(log.chunk().await.is_err());
    assert_eq!(rig.metric("apilb_stream_failures_total{class=\"other\"}").await, 1.0);
}

#[tokio::test]
async fn a_log_that_a_stopping_backend_ends_goes_on_or_is_cut_though_no_probe_had_noticed() {
    for (file, rest) in [(line(1, "old\n") + &line(5, "new\n"), Some(b"new\n".to_vec())), (line(9, "rotated\n"), None)]
    {
        let rig = Rig::with(2).rare_probes().start().await;
        let (mut log, feed) = rig.held_stream(&rig.client().await, LOG, "text/plain").await;
        let here = rig.backends.last("/log").backend;
        feed.send(line(1, "old\n")).await;
        assert_eq!(log.exactly(4).await, b"old\n");
        let script = move |seen: &Seen| seen.query("follow").map(|_| Reply::with(200, &TEXT, file.clone()));
        rig.backends[1 - here].behave(|mock| mock.script(script));
        rig.backends[here].behave(|mock| mock.readyz = Readyz::ShuttingDown);
        drop(feed);
        assert_eq!(log.rest().await.ok(), rest);
    }
}

#[tokio::test]
async fn with_limit_bytes_or_with_moves_off_a_log_passes_unchanged_and_is_cut() {
    for (moves, target) in [(true, format!("{LOG}&limitBytes=99")), (false, LOG.into())] {
        let rig = Rig::with(2).set("pools.api.move_watches", moves).start().await;
        let (mut log, feed) = rig.held_stream(&rig.client().await, &target, "text/plain").await;
        let own = line(1, "the container's own time\n");
        feed.send(own.clone()).await;
        assert_eq!(log.exactly(own.len()).await, own.as_bytes());
        feed.abort().await;
        assert!(log.chunk().await.is_err());
        assert_eq!(rig.backends.seen("/log").iter().map(|seen| &*seen.target).collect::<Vec<_>>(), [target]);
    }
}

#[tokio::test]
async fn a_log_of_known_length_loses_that_with_its_timestamps() {
    let script = |seen: &Seen| seen.query("follow").map(|_| Reply::with(200, &TEXT, line(1, "done\n")));
    let rig = Rig::with(1).behave(|backend| backend.script(script)).start().await;
    assert_eq!(rig.client().await.stream(LOG).await.rest().await.unwrap(), b"done\n");
}

#[tokio::test]
async fn another_node_agents_log_reaches_the_client_as_it_would_directly() {
    const OWN: &str = "2026-01-01T00:00:00Z the container's own time\n";
    let stamped: [fn() -> Reply; 5] = [
        || Reply::with(200, &TEXT, OWN),
        || Reply::with(200, &TEXT, format!("2026-01-01T00:00:01.25Z {OWN}")),
        || Reply::with(200, &TEXT, format!("Jan  1 00:00:01 {OWN}")),
        || Reply::with(200, &[("content-encoding", "br")], "unreadable"),
        || Reply::status(400, "BadRequest", "timestamps are not supported"),
    ];
    for stamped in stamped {
        let script = move |seen: &Seen| {
            seen.query("follow")
                .map(|_| seen.query("timestamps").map_or_else(|| Reply::with(200, &TEXT, OWN), |_| stamped()))
        };
        let rig = Rig::with(1).behave(|backend| backend.script(script)).start().await;
        assert_eq!(rig.client().await.stream(LOG).await.rest().await.unwrap(), OWN.as_bytes());
    }
}
