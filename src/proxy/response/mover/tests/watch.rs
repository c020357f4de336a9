//! Checks a watching client's history against the store's.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::super::watch::{WatchCursor, WatchTerms};
use super::store::{EXISTING, Store, StreamingLists};
use super::world::{self, Client, Health, pass, simulate};
use crate::k8s::watch::samples::{self, ENCODINGS, Sample};
use crate::k8s::watch::{Encoding, WatchQuery};
use crate::upstream::BackendId;
use crate::work::{Command, CutReason};

type World = world::World<Store>;

const START: u64 = 100;

fn encoding(seed: u64) -> Encoding {
    ENCODINGS[seed as usize % 3]
}

fn watch(world: &Rc<World>, query: &str) -> Rc<Client> {
    let uri = format!("/api/v1/pods?watch=1&{query}").parse().unwrap();
    let query = WatchQuery { is_of_one_object: world.has_one_object.get(), ..WatchQuery::of(&uri) };
    let marked = query.with_bookmarks(&uri);
    let terms = WatchTerms {
        query,
        started: Instant::now(),
        encoding: world.encoding.get(),
        bookmarks_added: marked.is_some(),
        takes_bookmarks: true,
        wants_table: false,
        may_move: true,
        honours_versions: true,
        needs_priming: true,
    };
    world.connect(uri.clone(), &marked.unwrap_or(uri), WatchCursor::new(terms))
}

impl Client {
    /// Panics on a part of an event.
    fn events(&self, world: &World) -> Vec<(String, u64)> {
        samples::decode(world.encoding.get().unwrap(), &self.received.borrow())
    }

    fn changes(&self, world: &World) -> Vec<(String, u64)> {
        self.events(world).into_iter().filter(|(kind, version)| kind != "BOOKMARK" && *version > START).collect()
    }
}

fn stored(world: &World) -> Vec<(String, u64)> {
    world.history.borrow().iter().map(|(kind, version)| (kind.to_string(), *version)).collect()
}

fn disturb(world: &World, client: &Client) {
    let (server, here) = (world.roll(3), world.here.get());
    let health = world.health(server);
    match world.roll(40) {
        0..=11 => world.write(true),
        12..=17 => world.write(false),
        18..=19 => world.bookmark(),
        20..=25 if health == Health::Frozen => world.set(server, Health::Ready),
        20..=25 if health != Health::Ready => {
            world.end_streams(server, true);
            world.start(server);
        }
        26 => {
            world.set(server, Health::Down);
            world.end_streams(server, false);
        }
        27 if health == Health::Ready => world.set(server, Health::Draining),
        28 if health == Health::Ready => world.set(server, Health::Frozen),
        29 if health == Health::Draining => {
            world.set(server, Health::Down);
            world.end_streams(server, true);
        }
        30 if world.roll(3) == 0 => world.end_streams(server, false),
        31 => world.oldest[server as usize].set(world.revision.get()),
        32..=33 => world.send(Command::Refresh { prime: (world.roll(2) == 0).then_some(BackendId(server)) }),
        34..=35 => world.send(Command::Rebalance(BackendId(server))),
        36 if world.health(here) == Health::Frozen => world.send(Command::Cut(CutReason::Silent)),
        36..=37 => world.send(Command::Leave { from: BackendId(here), or_end: world.roll(8) == 0 }),
        _ => {
            client.stalled.set(world.roll(3) == 0);
            world.write(false);
        }
    }
}

#[test]
fn whatever_fails_a_client_gets_the_stores_history_or_a_clean_end() {
    let (mut moves, mut survivors) = (0, 0);
    for seed in 0..1500 {
        let query = ["resourceVersion=100", "resourceVersion=100&allowWatchBookmarks=1", "", "allowWatchBookmarks=1"]
            [seed as usize / 2 % 4];
        simulate(async {
            let world = World::with_store(seed, encoding(seed));
            world.has_one_object.set(world.roll(3) == 0);
            world.batches.set(!world.has_one_object.get() && world.roll(2) == 0);
            world.streaming_lists.set([StreamingLists::Off, StreamingLists::On][world.roll(2) as usize]);
            let existing = world.objects();
            let client = watch(&world, query);
            for _ in 0..80 {
                disturb(&world, &client);
                pass([0, 1, 10, 100, 400, 1500][world.roll(6) as usize]).await;
            }
            client.stalled.set(false);
            (0..3).for_each(|server| world.set(server, Health::Ready));
            pass(60_000).await;

            let (events, changes, stored) = (client.events(&world), client.changes(&world), stored(&world));
            assert!(stored.starts_with(&changes), "seed {seed}: got {changes:?} of {stored:?}");
            assert!(
                client.ended.get().is_some_and(|(_, cleanly)| cleanly) || changes == stored,
                "seed {seed}: open, and behind"
            );
            assert!(client.ended.get().is_none_or(|(_, cleanly)| cleanly), "seed {seed}: aborted");
            let before: Vec<_> =
                events.iter().filter(|(_, version)| *version < START).map(|(_, version)| *version).collect();
            let expected = if query.contains("Version") { &[][..] } else { &existing };
            assert!(
                before == expected || changes.is_empty() && expected.starts_with(&before),
                "seed {seed}: began with {before:?}"
            );
            assert!(events.iter().all(|(kind, _)| kind != "ERROR"), "seed {seed}: a refusal leaked");
            assert!(
                query.contains("Bookmarks") || events.iter().all(|(kind, _)| kind != "BOOKMARK"),
                "seed {seed}: a bookmark leaked"
            );
            // A client resumes from a bookmark, so no earlier event may follow one.
            let late = events
                .windows(2)
                .any(|pair| pair[0].0 == "BOOKMARK" && pair[1].0 != "BOOKMARK" && pair[1].1 <= pair[0].1);
            assert!(!late, "seed {seed}: {events:?}");
            moves += world.moves.get();
            survivors += usize::from(client.ended.get().is_none());
        });
    }
    assert!(moves > 3000 && survivors > 300, "too little was tried: {moves} moves, {survivors} survivors");
}

#[test]
fn a_watch_outlives_rolling_restarts_whether_busy_or_quiet() {
    for seed in 0..200 {
        // With kubeadm's flags the port closes at once, so no side watch can be opened on the leaving server.
        let (busy, leaving) = (seed % 4 < 2, if seed % 8 < 4 { Health::Draining } else { Health::Down });
        simulate(async {
            let world = World::with_store(seed, encoding(seed));
            let client = watch(&world, "resourceVersion=100");
            for server in [0, 1, 2, 0, 1, 2] {
                world.set(server, leaving);
                for _ in 0..10 {
                    world.write(busy);
                    world.send(Command::Leave { from: BackendId(server), or_end: false });
                    pass(500).await;
                }
                world.end_streams(server, true);
                world.start(server);
                world.send(Command::Refresh { prime: None });
                pass(3000).await;
            }
            world.write(true);
            pass(5000).await;
            assert_eq!((client.events(&world), client.ended.get()), (stored(&world), None), "seed {seed}");
        });
    }
}

#[test]
fn a_backend_is_primed_once_also_if_it_cannot_take_the_first_try() {
    simulate(async {
        let world = World::with_store(0, encoding(0));
        let _client = watch(&world, "resourceVersion=100");
        world.set(1, Health::Down);
        world.send(Command::Refresh { prime: Some(BackendId(1)) });
        pass(200).await;
        world.set(1, Health::Ready);
        pass(10_000).await;
        assert_eq!(world.servers[1].streams_taken.get(), 1);
    });
}

#[test]
fn a_watch_of_the_current_state_outlives_crashes_wherever_its_place_can_be_proved() {
    use StreamingLists::{Off, On, Refused};
    for seed in 0..120 {
        let (has_one_object, streaming_lists) =
            [(true, Off), (true, Refused), (true, On), (false, On)][seed as usize % 4];
        simulate(async {
            let world = World::with_store(seed, encoding(seed));
            world.has_one_object.set(has_one_object);
            world.streaming_lists.set(streaming_lists);
            let mut expected: Vec<_> = world.objects().into_iter().map(|version| ("ADDED".into(), version)).collect();
            let client = watch(&world, "");
            for _ in 0..4 {
                pass(11_000).await;
                world.write(false);
                // For one object, no backend needs to have any history.
                (0..3).filter(|_| has_one_object).for_each(|server| world.start(server));
                world.end_streams(world.here.get(), false);
            }
            pass(5000).await;
            world.write(true);
            pass(5000).await;
            expected.extend(stored(&world));
            assert_eq!((client.events(&world), client.ended.get()), (expected, None), "seed {seed}");
        });
    }
}

#[test]
fn one_object_that_changed_where_no_history_reaches_ends_its_watch() {
    for seed in 0..30 {
        simulate(async {
            let world = World::with_store(seed, encoding(seed));
            world.has_one_object.set(true);
            let client = watch(&world, "");
            pass(1000).await;
            world.end_streams(0, false);
            (0..2).for_each(|_| world.write(true));
            (0..3).for_each(|server| world.start(server));
            pass(60_000).await;
            let ended = client.ended_cleanly();
            assert_eq!(
                (client.events(&world), ended),
                (vec![("ADDED".into(), EXISTING[0])], Some(true)),
                "seed {seed}"
            );
        });
    }
}

#[test]
fn events_that_expire_together_survive_a_cut_among_them() {
    for seed in 0..200 {
        simulate(async {
            let world = World::with_store(seed, encoding(seed));
            world.batches.set(true);
            let client = watch(&world, "resourceVersion=100");
            for _ in 0..4 {
                (0..3).for_each(|_| world.write(true));
                pass(world.roll(40)).await;
                world.end_streams(world.here.get(), false);
                pass(11_000).await;
            }
            assert_eq!((client.events(&world), client.ended.get()), (stored(&world), None), "seed {seed}");
        });
    }
}

#[test]
fn a_stranded_watch_waits_a_moment_for_a_backend_to_be_ready() {
    simulate(async {
        let world = World::with_store(1, Encoding::Json);
        let client = watch(&world, "resourceVersion=100");
        (0..3).for_each(|server| world.set(server, Health::Down));
        world.end_streams(0, false);
        pass(800).await;
        world.set(2, Health::Ready);
        pass(10_000).await;
        assert_eq!((world.here.get(), client.ended.get()), (2, None));
    });
}

#[test]
fn failed_moves_long_ago_do_not_end_a_watch_at_the_next_drain() {
    simulate(async {
        let world = World::with_store(1, Encoding::Json);
        let client = watch(&world, "resourceVersion=100");
        world.denied.set(true);
        for _ in 0..40 {
            world.send(Command::Leave { from: BackendId(0), or_end: false });
            pass(500).await;
        }
        world.denied.set(false);
        pass(60_000).await;
        world.send(Command::Leave { from: BackendId(0), or_end: true });
        pass(1000).await;
        assert_eq!((world.moves.get(), client.ended.get()), (1, None));
    });
}

#[test]
fn a_moved_watch_ends_at_its_own_timeout() {
    simulate(async {
        let (world, started) = (World::with_store(1, Encoding::Json), Instant::now());
        let client = watch(&world, "resourceVersion=100&timeoutSeconds=10");
        pass(4300).await;
        world.send(Command::Rebalance(BackendId(1)));
        pass(60_000).await;
        assert_eq!((world.here.get(), client.ended.get()), (1, Some((started + Duration::from_secs(10), true))));
    });
}

#[test]
fn a_resent_watch_ends_at_its_own_timeout() {
    simulate(async {
        let (world, started) = (World::with_store(1, Encoding::Json), Instant::now());
        world.streaming_lists.set(StreamingLists::Refused);
        world.set(0, Health::Frozen);
        let client = watch(&world, "timeoutSeconds=10");
        pass(4300).await;
        world.set(0, Health::Ready);
        pass(60_000).await;
        assert_eq!(*world.opened.borrow(), ["watch=1&timeoutSeconds=6"]);
        assert_eq!(client.ended.get(), Some((started + Duration::from_secs(10), true)));
    });
}

#[test]
fn a_user_who_lost_access_gets_no_event_after_the_cut() {
    simulate(async {
        let world = World::with_store(1, Encoding::Json);
        let client = watch(&world, "resourceVersion=100");
        world.denied.set(true);
        world.end_streams(0, false);
        world.write(true);
        pass(60_000).await;
        assert_eq!((client.events(&world), client.ended_cleanly()), (vec![], Some(true)));
    });
}

#[test]
fn a_410_reaches_the_client_only_when_no_backend_has_the_history() {
    for restarted in [2, 3] {
        simulate(async {
            let world = World::with_store(7, Encoding::Json);
            world.write(true);
            (0..restarted).for_each(|server| world.start(server));
            let client = watch(&world, "resourceVersion=100");
            pass(60_000).await;
            if restarted == 2 {
                assert_eq!(client.events(&world), stored(&world));
            } else {
                assert_eq!(*client.received.borrow(), samples::encode(Encoding::Json, Sample::expired()));
            }
        });
    }
}

#[test]
fn an_end_that_a_healthy_backend_chose_is_passed_on() {
    simulate(async {
        let world = World::with_store(1, Encoding::Json);
        let client = watch(&world, "resourceVersion=100");
        world.end_streams(0, true);
        pass(1000).await;
        assert_eq!((world.moves.get(), client.ended_cleanly()), (0, Some(true)));
    });
}
