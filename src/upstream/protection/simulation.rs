//! Drives gates against a model of apiservers, with seeded noise and a clock of its own.
//!
//! A model apiserver shares its cores evenly among its lists. Its probes are as measured on real ones: with the cores
//! taken, a third to two thirds of them are late, by some milliseconds, however many lists there are.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use tokio::time::Instant;

use super::costs::Costs;
use super::gate::{CostlyRead, Gate, ReadId, Rejected, Timing, Waiter};
use crate::upstream::backend::BackendId;
use crate::who::Who;

/// In seconds, as all times here.
const STEP: f64 = 0.01;
const BACKENDS: usize = 3;
const SEEDS: std::ops::Range<u64> = 0..4;

/// Loops with one name, each of which reads again as soon as it has an answer.
#[derive(Clone, Default)]
struct Client {
    instance: usize,
    loops: usize,
    /// Each loop reads only once.
    is_burst: bool,
    is_list: bool,
    /// What a read needs of a core, and how long it waits for something else.
    cpu: f64,
    idle: f64,
    open: usize,
    served: usize,
    rejected: usize,
    longest_wait: f64,
}

fn flood(loops: usize) -> Client {
    Client { loops, is_list: true, cpu: 0.3, ..Client::default() }
}

struct Read {
    client: usize,
    id: Option<ReadId>,
    answer: Receiver<Option<usize>>,
    /// Since when it waits, or is at its backend.
    since: f64,
    backend: Option<usize>,
    cpu: f64,
    idle: f64,
}

struct ModelWaiter(Vec<usize>, Sender<Option<usize>>);

impl Waiter for ModelWaiter {
    fn try_start(&mut self, has_room: &dyn Fn(BackendId) -> bool) -> Option<BackendId> {
        let backend = *self.0.iter().find(|backend| has_room(BackendId(**backend as u64)))?;
        self.1.send(Some(backend)).unwrap();
        Some(BackendId(backend as u64))
    }

    fn reject(&mut self, _: Rejected) {
        self.1.send(None).unwrap();
    }
}

struct Instance {
    gate: Gate,
    costs: Costs,
    /// For each backend: when its latest probe began, what that takes until it is answered, and the pause after it.
    probes: [(f64, Option<f64>, f64); BACKENDS],
}

struct World {
    start: Instant,
    steps: u32,
    random: fastrand::Rng,
    cores: f64,
    /// What every request waits, probes included.
    distance: f64,
    /// What a read waits for etcd, and one probe in each second.
    etcd: f64,
    /// The share of probes that are up to 30 ms late for no reason.
    noise: f64,
    in_service: Vec<usize>,
    instances: Vec<Instance>,
    clients: Vec<Client>,
    reads: Vec<Read>,
    /// Each backend's running lists for each core, now and at each step of the latest run.
    load: [f64; BACKENDS],
    loads: Vec<f64>,
}

impl World {
    fn new(seed: u64, cores: u32, instances: usize) -> Self {
        let (start, random) = (Instant::now(), fastrand::Rng::with_seed(seed));
        let instance = |_| Instance { gate: Gate::new(start), costs: Costs::new(), probes: Default::default() };
        let (steps, distance, etcd, noise, clients, reads, load, loads) = Default::default();
        let (cores, in_service, instances) = (cores.into(), vec![0, 1, 2], (0..instances).map(instance).collect());
        Self { start, steps, random, cores, distance, etcd, noise, in_service, instances, clients, reads, load, loads }
    }

    /// Counts start anew.
    fn run(&mut self, seconds: f64) -> &mut Self {
        self.loads.clear();
        self.clients.iter_mut().for_each(|it| (it.served, it.rejected, it.longest_wait) = (0, 0, 0.0));
        for _ in 0..(seconds / STEP) as u32 {
            self.steps += 1;
            let time = f64::from(self.steps) * STEP;
            let now = self.start + Duration::from_secs_f64(time);
            self.send(time, now);
            self.work(time, now);
            self.probe(time, now);
        }
        self
    }

    fn with(&mut self, client: Client) -> &mut Self {
        self.clients.push(client);
        self
    }

    fn send(&mut self, time: f64, now: Instant) {
        for (index, client) in self.clients.iter_mut().enumerate() {
            let Instance { gate, costs, .. } = &mut self.instances[client.instance];
            for _ in client.open..client.loops {
                let ((sender, answer), key, is_list) = (channel(), index as u64, client.is_list);
                self.random.shuffle(&mut self.in_service);
                let mut waiter = Box::new(ModelWaiter(self.in_service.clone(), sender));
                let read = CostlyRead { who: Who::Token(key.to_be_bytes()), key, is_list, description: String::new() };
                let id = if costs.is_costly(key, is_list) {
                    Some(gate.arrive(now, read, waiter))
                } else {
                    waiter.try_start(&|_| true).and(None)
                };
                let (cpu, idle) =
                    (client.cpu * (0.8 + 0.4 * self.random.f64()), client.idle + self.etcd + self.distance);
                self.reads.push(Read { client: index, id, answer, since: time, backend: None, cpu, idle });
                client.open += 1;
            }
            client.loops *= usize::from(!client.is_burst);
        }
    }

    fn work(&mut self, time: f64, now: Instant) {
        self.load = [0.0; BACKENDS];
        for read in self.reads.iter().filter(|read| read.idle <= 0.0) {
            read.backend.inspect(|backend| self.load[*backend] += (read.cpu / STEP).min(1.0) / self.cores);
        }
        self.loads.extend(self.load);
        self.reads.retain_mut(|read| {
            let (client, took) = (&mut self.clients[read.client], Duration::from_secs_f64(time - read.since));
            let Instance { gate, costs, .. } = &mut self.instances[client.instance];
            if let Some(backend) = read.backend {
                read.cpu -= if read.idle > 0.0 { 0.0 } else { STEP / self.load[backend].max(1.0) };
                read.idle -= STEP;
                let (key, backend, is_whole) = (read.client as u64, BackendId(backend as u64), read.cpu <= 0.0);
                if is_whole || self.steps.is_multiple_of(100) {
                    gate.learn(
                        now,
                        costs,
                        Timing { key, backend, took, is_whole, came_through_gate: read.id.is_some() },
                    );
                }
                if !is_whole {
                    return true;
                }
                client.served += 1;
            } else {
                let Ok(answer) = read.answer.try_recv() else { return true };
                client.longest_wait = client.longest_wait.max(time - read.since);
                (read.backend, read.since) = (answer, time);
                if answer.is_some() {
                    return true;
                }
                client.rejected += 1;
            }
            read.id.inspect(|id| gate.finish(now, *id, took));
            client.open -= 1;
            false
        });
    }

    fn probe(&mut self, time: f64, now: Instant) {
        for Instance { gate, probes, .. } in &mut self.instances {
            if self.steps.is_multiple_of(10) {
                gate.tick(now, true, &[0, 1, 2].map(BackendId));
            }
            for (backend, (began, takes, pause)) in probes.iter_mut().enumerate() {
                let id = BackendId(backend as u64);
                if let Some(took) = takes.take_if(|takes| *began + *takes <= time) {
                    let took = self.in_service.contains(&backend).then(|| Duration::from_secs_f64(took));
                    *pause = gate.note_probe(now, id, took).map_or(0.1, |pause| pause.as_secs_f64());
                }
                if takes.is_none() && time + STEP / 2.0 >= *began + if gate.wants_probe(id) { *pause } else { 1.0 } {
                    let late = match self.load[backend] {
                        ..=1.0 => 0.0,
                        ..=1.5 => 0.4,
                        _ => 0.67,
                    };
                    let mut delay = |share, most| (self.random.f64() < share).then(|| 0.003 + most * self.random.f64());
                    let delays = [
                        delay(late, 0.015),
                        delay(self.noise, 0.027),
                        (time as u32 > *began as u32).then_some(self.etcd),
                    ];
                    (*began, *takes) = (time, Some(0.001 + self.distance + delays.into_iter().flatten().sum::<f64>()));
                }
            }
        }
    }

    /// In the latest run, the cores were mostly in use, and seldom with more than `most` lists for each.
    #[track_caller]
    fn assert_held(&mut self, most: f64, case: impl std::fmt::Debug) {
        self.loads.sort_by(f64::total_cmp);
        let used = self.loads.iter().map(|load| load.min(1.0)).sum::<f64>() / self.loads.len() as f64;
        let high = self.loads[self.loads.len() * 9 / 10];
        assert!(used > 0.7 && high <= most, "{case:?}: {used:.2} of the cores used, and {high} lists for each");
    }
}

fn seeded<T: Copy>(cases: &[T]) -> impl Iterator<Item = (u64, T)> {
    SEEDS.flat_map(|seed| cases.iter().map(move |case| (seed, *case)))
}

#[test]
fn on_any_size_of_backend_a_flood_gets_most_of_the_cores_and_does_not_crowd_them() {
    for (seed, cores) in seeded(&[1, 2, 8, 64]) {
        let mut world = World::new(seed, cores, 1);
        world.run(3.0).with(flood(150.max(15 * cores as usize))).run(3.0).assert_held(16.0, (seed, cores));
        world.run(20.0).assert_held(3.0, (seed, cores));
    }
}

#[test]
fn a_burst_on_a_healthy_cluster_hardly_waits_however_far_noisy_or_slow_its_etcd() {
    let clusters =
        [(0.0, 0.0, 0.0), (0.2, 0.0, 0.0), (0.0, 0.2, 0.0), (0.0, 0.0, 0.15), (0.05, 0.1, 0.1), (0.0, 0.0, 0.9)];
    for (seed, cluster) in seeded(&clusters) {
        let mut world = World::new(seed, 1000, 1);
        world.run(3.0);
        (world.distance, world.etcd, world.noise) = cluster;
        world.run(60.0).with(Client { is_burst: true, cpu: 1.0, ..flood(300) }).run(2.5);
        let Client { served, longest_wait, .. } = world.clients[0];
        assert!(served == 300 && longest_wait < 1.0, "{seed} {cluster:?}: {served} served, after {longest_wait} s");
    }
}

#[test]
fn small_lists_need_not_wait_for_the_clock_and_do_not_open_the_limit_for_large_ones() {
    for seed in SEEDS {
        let small = Client { is_burst: true, cpu: 0.002, ..flood(1000) };
        assert_eq!(World::new(seed, 1000, 1).run(3.0).with(small.clone()).run(0.25).clients[0].served, 1000, "{seed}");
        let mut world = World::new(seed, 1000, 1);
        let limiter = world.run(3.0).with(flood(150)).with(small).run(0.08).instances[0].gate.limiter(BackendId(0));
        assert!(limiter.unwrap().in_flight() <= 8, "{seed}");
    }
}

#[test]
fn a_burst_hardly_waits_for_jitter_that_has_been_there_since_apilb_started() {
    for seed in SEEDS {
        let mut world = World::new(seed, 1000, 1);
        world.noise = 0.9;
        world.run(2.0).with(Client { is_burst: true, cpu: 1.0, ..flood(300) }).run(2.5);
        let Client { served, longest_wait, .. } = world.clients[0];
        assert!(served == 300 && longest_wait < 1.0, "{seed}: {served} served, after {longest_wait} s");
    }
}

#[test]
fn a_backend_that_becomes_slow_for_another_reason_does_not_starve_the_lists() {
    for (seed, slowness) in seeded(&[(0.03, 0.0), (0.3, 0.0), (0.0, 0.3)]) {
        let mut world = World::new(seed, 64, 1);
        world.run(3.0).with(flood(60)).run(5.0);
        (world.distance, world.etcd) = slowness;
        assert_eq!(world.run(15.0).clients[0].rejected, 0, "{seed} {slowness:?}");
        assert!(world.run(5.0).clients[0].longest_wait < 0.5, "{seed} {slowness:?}");
    }
}

#[test]
fn a_flood_is_held_beside_a_slow_etcd_and_hanging_reads_and_if_it_is_no_list() {
    let hanging = Client { cpu: 0.001, idle: 30.0, ..flood(20) };
    for (seed, (etcd, loops, is_list)) in seeded(&[(0.2, 0, true), (0.0, 20, true), (0.0, 0, false)]) {
        let mut world = World::new(seed, 4, 1);
        world.etcd = etcd;
        world.run(3.0).with(Client { loops, ..hanging.clone() }).run(2.0).with(Client { is_list, ..flood(150) });
        world.run(10.0).run(15.0).assert_held(3.0, (seed, etcd, loops, is_list));
    }
}

#[test]
fn several_instances_in_front_of_the_same_backends_hold_a_flood_together() {
    for (seed, instances) in seeded(&[2, 4]) {
        let mut world = World::new(seed, 8, instances);
        for instance in 0..instances {
            world.run(3.0).with(Client { instance, ..flood(100) });
        }
        world.run(20.0).run(20.0).assert_held(3.0, (seed, instances));
        assert!(world.clients.iter().all(|client| client.served > 400 / instances), "{seed} {instances}");
    }
}

#[test]
fn a_backend_that_returns_starts_low_and_then_takes_its_share() {
    for seed in SEEDS {
        let mut world = World::new(seed, 16, 1);
        world.run(3.0).with(flood(200)).run(5.0).in_service = vec![1, 2];
        assert_eq!(world.run(8.0).instances[0].gate.limiter(BackendId(0)).unwrap().limit(), 1, "{seed}");
        world.in_service.push(0);
        world.run(3.0).run(10.0).assert_held(3.0, seed);
    }
}

#[test]
fn quick_reads_never_wait_a_newcomer_goes_first_and_two_floods_share_evenly() {
    for seed in SEEDS {
        let mut world = World::new(seed, 2, 1);
        world.run(3.0).with(Client { cpu: 0.002, ..flood(2) }).run(1.0).with(flood(300)).run(5.0).with(flood(1));
        assert!(
            world.run(5.0).clients[2].longest_wait <= STEP + 1e-6 && world.clients[0].longest_wait == 0.0,
            "{seed}"
        );
        world.clients[2].loops = 20;
        let [_, first, second] = &world.run(30.0).run(20.0).clients[..] else { unreachable!() };
        assert!(first.served.abs_diff(second.served) < first.served / 3, "{seed}: {} {}", first.served, second.served);
    }
}

#[test]
fn a_newcomer_does_not_wait_for_the_reads_that_got_in_before_a_cut() {
    for seed in SEEDS {
        let mut world = World::new(seed, 8, 1);
        world.run(3.0).with(Client { cpu: 10.0, ..flood(300) }).run(3.0);
        let limiter = world.instances[0].gate.limiter(BackendId(0)).unwrap();
        assert!(limiter.in_flight() > 2 * limiter.limit(), "{seed}");
        let Client { served, longest_wait, .. } = world.with(Client { cpu: 0.1, ..flood(1) }).run(3.0).clients[1];
        assert!(served > 1 && longest_wait <= STEP + 1e-6, "{seed}: {served} served, after {longest_wait} s");
    }
}

#[test]
fn only_in_distress_are_waits_bounded_in_time_and_number_and_the_longest_queue_loses() {
    let mut world = World::new(1, 2, 1);
    world.run(3.0).with(Client { is_burst: true, cpu: 5.0, ..flood(4300) }).with(flood(5)).run(2.0);
    assert!(
        world.instances[0].gate.queued() <= 4096 && world.clients[0].rejected > 0 && world.clients[1].rejected == 0
    );
    assert!(world.run(15.0).instances[0].gate.queued() <= 5);
    let mut world = World::new(1, 10_000, 1);
    assert_eq!(world.run(3.0).with(Client { is_burst: true, ..flood(6000) }).run(1.5).clients[0].served, 6000);
}
