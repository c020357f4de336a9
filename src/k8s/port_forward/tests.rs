use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::peer::{Headers, Input, Peer};
use super::session::{MAX_OUTPUT, MAX_PINGS, MAX_STREAMS};
use super::stream::header;
use super::*;
use crate::k8s::spdy::{Frame, Piece};

const RESET: &str =
    "error forwarding port 80 to pod 1f, uid : read tcp4 127.0.0.1:4->127.0.0.1:80: read: connection reset by peer";

/// A frame as a peer has read it.
#[derive(Debug, PartialEq)]
enum Heard {
    Opened(u32, Headers),
    Replied(u32),
    Data(u32, Vec<u8>, bool),
    Other(Frame),
}

/// A session, with a peer at each of its ends. Bytes pass in pieces of random sizes.
struct World {
    session: Session,
    protocol: StreamProtocol,
    client: Peer,
    backends: BTreeMap<LinkId, Peer>,
    random: fastrand::Rng,
    now: Instant,
}

impl World {
    fn new(seed: u64) -> Self {
        let (protocol, now) = (StreamProtocol::ALL[seed as usize % 2], Instant::now());
        let (session, client) = (Session::new(protocol, now), Peer::new(protocol, true));
        Self { session, protocol, client, backends: BTreeMap::new(), random: fastrand::Rng::with_seed(seed), now }
    }

    fn peer(&mut self, side: Side) -> &mut Peer {
        let Side::Backend(link) = side else { return &mut self.client };
        self.backends.entry(link).or_insert_with(|| Peer::new(self.protocol, false))
    }

    fn backend(&self) -> Side {
        Side::Backend(self.session.current())
    }

    fn piece_size(&mut self) -> usize {
        let largest = [4, 60, 200_000][self.random.usize(..3)];
        self.random.usize(1..largest)
    }

    /// Gives the session some of what a peer has written.
    fn send_some(&mut self, from: Side) -> Result<(), Error> {
        let size = self.piece_size();
        let output = &mut self.peer(from).output;
        let mut piece = output.bytes()[..size.min(output.len())].to_vec();
        output.consume(size);
        self.session.receive(from, &mut piece, self.now)
    }

    fn send_all(&mut self, from: Side) -> Result<(), Error> {
        while !self.peer(from).output.is_empty() {
            self.send_some(from)?;
        }
        Ok(())
    }

    fn hear(&mut self, side: Side, at_most: usize) -> Vec<Heard> {
        let output = self.session.output(side);
        let mut bytes = output[..at_most.min(output.len())].to_vec();
        self.session.consume(side, at_most);
        let (peer, mut input, mut heard) = (self.peer(side), Input::new(&mut bytes), Vec::new());
        while let Some(piece) = peer.next(&mut input, &mut 0).unwrap() {
            heard.push(match piece {
                Piece::Data { stream, fin, bytes } => Heard::Data(stream, bytes.to_vec(), fin),
                Piece::Control(Frame::SynStream { stream, block, .. }) => {
                    Heard::Opened(stream, peer.header_reader.read(&block).unwrap())
                }
                Piece::Control(Frame::SynReply { stream, block, .. }) => {
                    peer.header_reader.read(&block).unwrap();
                    Heard::Replied(stream)
                }
                Piece::Control(frame) => Heard::Other(frame),
            });
        }
        heard
    }

    /// Connection number n has the streams 4n + 1, for its error, and 4n + 3.
    fn open(&mut self, stream: u32) {
        let kind = if stream % 4 == 1 { "error" } else { "data" };
        let headers = [("streamtype", kind), ("port", "80"), ("requestid", &(stream / 4).to_string())];
        let block = self.client.header_block(&headers.map(|(name, value)| (name.into(), value.into())).into());
        self.client.send(&Frame::SynStream { stream, fin: false, block });
    }

    fn accept(&mut self, side: Side, stream: u32) {
        let block = self.peer(side).header_block(&Headers::new());
        self.peer(side).send(&Frame::SynReply { stream, fin: false, block });
    }

    /// Opens the first connection on the current link, and lets all hear of it.
    fn connect(&mut self) -> Side {
        let backend = self.backend();
        for stream in [1, 3] {
            self.open(stream);
            self.send_all(Side::Client).unwrap();
            self.accept(backend, stream);
            self.send_all(backend).unwrap();
        }
        self.hear(backend, usize::MAX);
        assert_eq!(self.hear(Side::Client, usize::MAX), [Heard::Replied(1), Heard::Replied(3)]);
        backend
    }
}

/// One local connection, which sends its bytes to a pod that echoes them.
#[derive(Default)]
struct Connection {
    sent: Vec<u8>,
    echoed: Vec<u8>,
    replies: u8,
    /// The links on which a pod has had its bytes.
    reached: Vec<LinkId>,
    was_reset: bool,
    data_ended: bool,
    error_ended: bool,
}

/// kubectl's steps in `handleConnection`. It takes the next id for each stream, whichever connection that is for.
#[derive(Default)]
struct Kubectl {
    connections: Vec<Connection>,
    /// Each stream's connection, and whether it is the error stream.
    streams: BTreeMap<u32, (usize, bool)>,
}

impl Kubectl {
    fn open(&mut self, world: &mut World, number: usize, is_error: bool) {
        let stream = 2 * self.streams.len() as u32 + 1;
        self.streams.insert(stream, (number, is_error));
        let headers = [("streamtype", if is_error { "error" } else { "data" }), ("requestid", &number.to_string())];
        let block = world.client.header_block(&headers.map(|(name, value)| (name.into(), value.into())).into());
        world.client.send(&Frame::SynStream { stream, fin: false, block });
    }

    fn hear(&mut self, world: &mut World, heard: Heard) {
        let stream = match heard {
            Heard::Replied(stream) | Heard::Data(stream, ..) | Heard::Other(Frame::Reset { stream, .. }) => stream,
            Heard::Other(Frame::Ping { .. }) => return,
            _ => panic!("kubectl was sent {heard:?}"),
        };
        let (number, is_error) = self.streams[&stream];
        let connection = &mut self.connections[number];
        match heard {
            Heard::Replied(_) => {
                connection.replies += 1;
                world.client.send_data(stream, true, if is_error { &[] } else { &connection.sent });
                if is_error {
                    self.open(world, number, false);
                }
            }
            Heard::Data(_, text, fin) if is_error => {
                assert!(text.is_empty(), "kubectl would exit");
                connection.error_ended |= fin;
            }
            Heard::Data(_, bytes, fin) => {
                connection.echoed.extend(bytes);
                connection.data_ended |= fin;
            }
            _ => (connection.was_reset, connection.data_ended) = (true, true),
        }
    }
}

/// A runtime's streams on each link: their connection's number, and whether they are its error stream.
type Runtime = BTreeMap<(LinkId, u32), (usize, bool)>;

fn echo(world: &mut World, runtime: &mut Runtime, kubectl: &mut Kubectl, link: LinkId, heard: Heard) {
    let side = Side::Backend(link);
    match heard {
        Heard::Opened(stream, headers) => {
            assert!(runtime.range((link, stream)..=(link, u32::MAX)).next().is_none(), "ids must rise");
            let number = header(&headers, "requestid").unwrap().parse().unwrap();
            runtime.insert((link, stream), (number, header(&headers, "streamtype") == Some("error")));
            world.accept(side, stream);
        }
        Heard::Data(stream, bytes, fin) => {
            let (number, false) = runtime[&(link, stream)] else { return };
            let errors = runtime.iter().find(|((on, _), role)| *on == link && **role == (number, true));
            let ((_, errors), _) = errors.expect("a pair is on one link");
            kubectl.connections[number].reached.push(link);
            world.peer(side).send_data(stream, fin, &bytes);
            world.peer(side).send_data(*errors, fin, &[]);
        }
        Heard::Other(ping @ Frame::Ping { .. }) => world.peer(side).send(&ping),
        _ => {}
    }
}

#[test]
fn through_any_moves_and_losses_each_connection_is_whole_or_reported_cut_and_kubectl_lives() {
    let (mut whole, mut broken) = (0, 0);
    for seed in 0..300 {
        let (mut world, mut kubectl, mut runtime) = (World::new(seed), Kubectl::default(), Runtime::new());
        let (mut links, mut reported, may_lose) = (vec![world.session.current()], 0, seed % 3 > 0);
        for step in 0.. {
            let is_settling = step >= 400;
            if is_settling && kubectl.connections.iter().all(|each| each.data_ended && each.error_ended) {
                break;
            }
            assert!(step < 20_000, "seed {seed}: a connection hangs");
            let (link, size) = (*world.random.choice(&links).unwrap(), world.piece_size());
            match world.random.u8(if is_settling { 8 } else { 0 }..100) {
                0 => links.push(world.session.switch()),
                1 if may_lose => {
                    reported += world.session.lose(link);
                    links.retain(|each| *each != link && *each != world.session.current());
                    links.push(world.session.current());
                }
                1..3 => world.client.send(&Frame::Ping { id: 1 }),
                3..8 => {
                    let mut sent = vec![0; [1, 300, 70_000][world.random.usize(..3)]];
                    world.random.fill(&mut sent);
                    kubectl.connections.push(Connection { sent, ..Connection::default() });
                    kubectl.open(&mut world, kubectl.connections.len() - 1, true);
                }
                8..30 if world.session.has_room_for(Side::Client) => world.send_some(Side::Client).unwrap(),
                30..55 if world.session.has_room_for(Side::Backend(link)) => {
                    world.send_some(Side::Backend(link)).unwrap()
                }
                55..75 => world.hear(Side::Client, size).into_iter().for_each(|heard| kubectl.hear(&mut world, heard)),
                _ => {
                    let heard = world.hear(Side::Backend(link), size);
                    heard.into_iter().for_each(|heard| echo(&mut world, &mut runtime, &mut kubectl, link, heard));
                }
            }
        }
        let cut = kubectl.connections.iter().filter(|each| each.echoed != each.sent).count();
        assert!(cut <= reported, "seed {seed}");
        for Connection { sent, echoed, replies, reached, was_reset, .. } in &kubectl.connections {
            assert!(sent.starts_with(echoed) && (sent == echoed || *was_reset) && *replies == 2, "seed {seed}");
            assert!(reached.iter().all(|link| *link == reached[0]), "seed {seed}: bytes were sent twice");
        }
        world.send_all(Side::Client).unwrap();
        world.session.switch();
        assert!(links.iter().all(|link| world.session.is_spent(*link)), "seed {seed}: a stream has leaked");
        (whole, broken) = (whole + kubectl.connections.len() - cut, broken + cut);
    }
    assert!(whole > 1000 && broken > 50, "{whole} whole and {broken} cut");
}

#[test]
fn only_the_text_for_one_broken_connection_is_withheld() {
    let long = format!("{RESET}{}", " ".repeat(5000));
    let texts = [
        (RESET, true),
        ("readfrom tcp4 127.0.0.1:4->127.0.0.1:80: write: broken pipe", true),
        ("IPv4: dial tcp4 127.0.0.1:80: connect: connection refused IPv6: connection reset by peer", false),
        ("failed to find sandbox \"1f\" in store: not found", false),
        (&long, false),
    ];
    for (seed, (text, is_withheld)) in (0..40).zip(texts.into_iter().cycle()) {
        let mut world = World::new(seed);
        let backend = world.connect();
        world.peer(backend).send_data(1, false, text.as_bytes());
        world.peer(backend).send_data(1, true, b"");
        world.send_all(backend).unwrap();
        let heard = world.hear(Side::Client, usize::MAX);
        let shown = heard.iter().flat_map(|each| if let Heard::Data(1, bytes, _) = each { &bytes[..] } else { &[] });
        assert_eq!(Vec::from_iter(shown.copied()), if is_withheld { "" } else { text }.as_bytes());
        assert!(matches!(heard.last(), Some(Heard::Data(1, _, true))));
        assert_eq!(world.session.take_notices().contains(&Notice::Withheld(text.into())), is_withheld);
    }
}

#[test]
fn a_backends_goaway_is_kept_from_the_client_and_its_open_connection_goes_on() {
    let mut world = World::new(0);
    let old = world.connect();
    world.open(5);
    world.send_all(Side::Client).unwrap();
    world.peer(old).send(&Frame::GoAway { last_stream: 3, status: 0 });
    world.peer(old).send_data(3, false, b"x");
    world.send_all(old).unwrap();
    assert_eq!(world.hear(Side::Client, usize::MAX), [Heard::Data(3, b"x".into(), false)]);
    assert!(world.backend() != old && matches!(world.hear(world.backend(), usize::MAX)[..], [Heard::Opened(5, _)]));
}

#[test]
fn a_failure_reaches_open_and_later_connections() {
    let mut world = World::new(1);
    world.connect();
    assert!(world.session.fail("closed"));
    world.open(5);
    world.send_all(Side::Client).unwrap();
    let heard = world.hear(Side::Client, usize::MAX);
    assert!([1, 5].iter().all(|stream| heard.contains(&Heard::Data(*stream, b"apilb: closed".into(), true))));
}

#[test]
fn pings_are_answered_with_no_backend_and_a_flood_of_them_is_an_error() {
    for seed in 0..2 {
        let mut world = World::new(seed);
        for _ in 0..3 {
            (0..MAX_PINGS).for_each(|_| world.client.send(&Frame::Ping { id: 1 }));
            world.now += Duration::from_secs(10);
            world.send_all(Side::Client).unwrap();
            assert_eq!(world.hear(Side::Client, usize::MAX).len(), MAX_PINGS);
        }
        assert!(!world.session.take_activity());
        world.client.send(&Frame::Ping { id: 1 });
        assert_eq!(world.send_all(Side::Client), Err(Error::TooManyPings));
    }
}

#[test]
fn a_flood_of_streams_or_of_inflating_headers_is_an_error() {
    let mut world = World::new(0);
    (0..MAX_STREAMS as u32).for_each(|number| world.open(2 * number + 1));
    world.send_all(Side::Client).unwrap();
    world.open(99_999);
    assert_eq!(world.send_all(Side::Client), Err(Error::TooManyStreams(MAX_STREAMS / 2)));

    let (mut world, headers) = (World::new(0), vec![("a".into(), "b".repeat(60_000))]);
    for stream in (1..300).step_by(2) {
        let block = world.client.header_block(&headers);
        world.client.send(&Frame::SynStream { stream, fin: false, block });
    }
    assert_eq!(world.send_all(Side::Client), Err(Error::Overflow));
    assert!(world.session.output(world.backend()).len() < MAX_OUTPUT + 70_000);
}

#[test]
fn a_stream_id_that_does_not_rise_is_an_error() {
    let mut world = World::new(0);
    world.connect();
    world.open(3);
    assert_eq!(world.send_all(Side::Client), Err(Error::StreamId));
}
