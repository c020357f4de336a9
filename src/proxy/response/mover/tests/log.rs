//! Compares the bytes of a followed log with those that a direct client gets.

use std::ops::Deref;
use std::rc::Rc;

use super::container::{Container, Reader, Stamp};
use super::world::{self, Client, Health, pass, simulate};
use crate::k8s::log::{LogCursor, LogQuery};
use crate::upstream::BackendId;
use crate::work::{Command, CutReason};

type World = world::World<Container>;

struct Follower {
    client: Rc<Client>,
    /// Began at the same moment, on an apiserver that stays up.
    direct: Reader,
}

fn follow(world: &Rc<World>, tail: Option<u64>, wants_timestamps: bool) -> Follower {
    let lines = tail.map_or(String::new(), |count| format!("&tailLines={count}"));
    let uri = format!("/log?timestamps={wants_timestamps}{lines}").parse().unwrap();
    let query = LogQuery { wants_timestamps, tail };
    let (direct, sent) = (world.reader(&uri), query.with_timestamps(&uri).unwrap());
    Follower { client: world.connect(uri, &sent, LogCursor::new(query)), direct }
}

impl Deref for Follower {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Follower {
    fn text(&self) -> String {
        String::from_utf8(self.received.borrow().clone()).unwrap()
    }

    fn expected(&self, world: &World) -> String {
        self.direct.clone().read(world).0
    }

    #[track_caller]
    fn assert_is_following(&self, world: &World, seed: u64) {
        assert_eq!(self.ended.get(), None, "seed {seed}");
        assert!(self.text() == self.expected(world), "seed {seed}");
    }
}

fn write(world: &World) {
    let later = [0, 0, 1, 300, 2000][world.roll(5) as usize];
    match world.roll(20) {
        // The other of stdout and stderr, stamped a moment ago.
        0..=1 => world.write_at(world.clock.get() - world.roll(500), "late\n"),
        2..=3 => world.write(later, "unfinished "),
        4 => world.write(later, "\n"),
        5 => world.write(later, "2026-01-01T00:00:00.000000000Z its own time\n"),
        6 if world.roll(8) == 0 => (0..250).for_each(|_| world.write(world.roll(2), "burst\n")),
        7..=10 => world.write(later, &format!("{}\n", world.roll(1000))),
        _ => world.write(later, "same\n"),
    }
}

fn disturb(world: &World, client: &Client) {
    let (server, here) = (world.roll(3), world.here.get());
    let health = world.health(server);
    match world.roll(40) {
        0..=15 => write(world),
        16..=23 => world.set(server, Health::Ready),
        24 => {
            world.set(server, Health::Down);
            world.end_streams(server, false);
        }
        25 if health == Health::Ready => world.set(server, Health::Draining),
        26 if health == Health::Ready => world.set(server, Health::Frozen),
        27 if health == Health::Draining => world.end_streams(server, true),
        28..=29 => world.end_streams(server, false),
        30 if world.health(here) == Health::Frozen => world.send(Command::Cut(CutReason::Silent)),
        30..=33 => world.send(Command::Leave { from: BackendId(here), or_end: true }),
        34 if world.roll(3) == 0 => world.rotate(),
        35 if world.roll(10) == 0 => world.restart_container(),
        36 if world.roll(5) == 0 => world.clock.update(|clock| clock - 5003),
        _ => {
            client.stalled.set(world.roll(3) == 0);
            world.wake();
        }
    }
}

#[test]
fn whatever_fails_a_client_gets_a_direct_clients_bytes_or_a_start_of_them() {
    let (mut moves, mut survivors) = (0, 0);
    for seed in 0..1500_u64 {
        simulate(async {
            let world = World::with_container(seed);
            (0..10).for_each(|_| write(&world));
            let tail = [None, Some(0), Some(1), Some(3)][seed as usize / 2 % 4];
            let client = follow(&world, tail, seed.is_multiple_of(2));
            for _ in 0..80 {
                disturb(&world, &client);
                pass([0, 1, 10, 100, 400, 1500][world.roll(6) as usize]).await;
            }
            client.stalled.set(false);
            (0..3).for_each(|server| world.set(server, Health::Ready));
            pass(120_000).await;

            let (text, expected) = (client.text(), client.expected(&world));
            assert!(expected.starts_with(&text), "seed {seed}: got {text:?} of {expected:?}");
            assert!(client.ended.get().is_some() || text == expected, "seed {seed}: open, and behind");
            moves += world.moves.get();
            survivors += usize::from(client.ended.get().is_none());
        });
    }
    assert!(moves > 3000 && survivors > 300, "too little was tried: {moves} moves, {survivors} survivors");
}

#[test]
fn a_log_outlives_restarts_and_crashes_whether_busy_or_quiet() {
    for seed in 0..120_u64 {
        simulate(async {
            let world = World::with_container(seed);
            ["a\n", "b\n"].iter().for_each(|line| world.write(1500, line));
            let client = follow(&world, [None, Some(2)][seed as usize / 2 % 2], seed.is_multiple_of(2));
            pass(1000).await;
            for is_announced in [true, false, false, true] {
                let here = world.here.get();
                world.set(here, Health::Draining);
                for _ in 0..10 {
                    (0..seed % 3).for_each(|_| write(&world));
                    if is_announced {
                        world.send(Command::Leave { from: BackendId(here), or_end: true });
                    }
                    pass(world.roll(500)).await;
                }
                world.end_streams(here, world.roll(2) == 0);
                (0..seed % 3 * 5).for_each(|_| write(&world));
                pass(11_000).await;
                world.set(here, Health::Ready);
            }
            world.write(1, "last\n");
            pass(5000).await;
            client.assert_is_following(&world, seed);
            assert_eq!(world.moves.get(), 4, "seed {seed}");
        });
    }
}

#[test]
fn no_more_of_the_file_is_read_than_it_takes() {
    for (missed, windows) in [(10, 1), (5000, 2), (11_000, 3)] {
        simulate(async {
            let world = World::with_container(1);
            (0..300).for_each(|_| world.write(100, "same\n"));
            let client = follow(&world, None, false);
            pass(1000).await;
            world.end_streams(0, false);
            (0..missed).for_each(|_| world.write(100, "same\n"));
            pass(10_000).await;
            client.assert_is_following(&world, missed);
            let all = ["timestamps=true&tailLines=200", "timestamps=true&tailLines=10000", "timestamps=true"];
            assert_eq!(*world.opened.borrow(), all[..windows]);
        });
    }
}

#[test]
fn no_line_is_lost_after_the_nodes_clock_is_set_back() {
    simulate(async {
        let world = World::with_container(1);
        let client = follow(&world, None, true);
        for _ in 0..3 {
            world.write(1, "same\n");
            world.clock.update(|clock| clock - 60_000);
            pass(1000).await;
            world.end_streams(world.here.get(), false);
        }
        pass(1000).await;
        client.assert_is_following(&world, 1);
    });
}

#[test]
fn a_log_that_cannot_move_stays_while_it_can_and_is_then_cut() {
    let obstacles: [fn(&World); 2] = [World::rotate, |world| world.denied.set(true)];
    for obstruct in obstacles {
        simulate(async {
            let world = World::with_container(1);
            world.write(1, "old\n");
            let client = follow(&world, None, false);
            pass(1000).await;
            obstruct(&world);
            for _ in 0..120 {
                world.send(Command::Leave { from: BackendId(0), or_end: true });
                pass(500).await;
            }
            pass(10_000).await;
            client.assert_is_following(&world, 1);
            assert!(world.opened.borrow().len() <= 12, "it tries ever less often");
            world.end_streams(0, false);
            world.write(2000, "new\n");
            pass(60_000).await;
            assert_eq!((&*client.text(), client.ended_cleanly()), ("old\n", Some(false)));
        });
    }
}

#[test]
fn a_restarted_container_ends_the_log_and_its_next_run_is_never_shown() {
    for is_cut in [false, true] {
        simulate(async {
            let world = World::with_container(1);
            world.write(1, "same\n");
            let client = follow(&world, None, false);
            pass(1000).await;
            if is_cut {
                world.end_streams(0, false);
            }
            world.restart_container();
            world.write(1, "same\n");
            pass(60_000).await;
            assert_eq!((&*client.text(), client.ended_cleanly()), ("same\n", Some(!is_cut)));
        });
    }
}

#[test]
fn behind_any_other_node_agent_a_client_gets_a_direct_clients_bytes() {
    let agents: [Stamp; 5] = [
        |_| String::new(),
        |_| "2026-01-01T00:00:00Z ".into(),
        |_| "2026-01-01T00:00:00.123+01:00 ".into(),
        |_| "2026-01-01 00:00:00.231042 +0000 WET ".into(),
        |time| format!("{time}\t"),
    ];
    for seed in 0..600_u64 {
        simulate(async {
            let world = World::with_container(seed);
            world.agent.set(Some(agents[seed as usize % 5]));
            let write =
                |_| world.write(1, &format!("2026-01-01T00:00:00.5Z the container's own {}\n", world.roll(1000)));
            (0..world.roll(4)).for_each(write);
            let client = follow(&world, [None, Some(0), Some(2)][world.roll(3) as usize], world.roll(4) == 0);
            for pause in [1000, 5, 2000] {
                pass(pause).await;
                (0..3).for_each(write);
            }
            pass(5000).await;
            client.assert_is_following(&world, seed);
        });
    }
}
