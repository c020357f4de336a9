//! Routes a port-forward's frames between its client and its links.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::error::Error;
use super::peer::{Headers, Input, Peer};
use super::stream::{CANCEL, LinkId, MAX_ERROR_BYTES, Stream, concerns_one_connection, header};
use crate::k8s::pod_stream::StreamProtocol;
use crate::k8s::spdy::{Frame, Piece};

/// Open at once. Each connection has two.
pub(super) const MAX_STREAMS: usize = 8192;
/// Half of what SPDY allows. A stream that is sent again takes a higher id, and those must not run out.
const MAX_STREAM_ID: u32 = 1 << 30;
/// A client may send `MAX_PINGS` in each `PING_WINDOW`. kubectl sends one in 5 s.
pub(super) const MAX_PINGS: usize = 1000;
const PING_WINDOW: Duration = Duration::from_secs(10);
/// Kubernetes' SPDY has no flow control. So a side is not read while this much waits for the other.
const HIGH_WATER: usize = 8 * 1024;
/// For one side. Only frames that are answered here, or that grow as they are encoded again, can pile up so far.
pub(super) const MAX_OUTPUT: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Backend(LinkId),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// The client has opened a connection to this port.
    Port(u16),
    /// The pod broke off one connection. kubectl would exit at this text, and so was not sent it.
    Withheld(String),
}

pub struct Session {
    protocol: StreamProtocol,
    client: Peer,
    links: BTreeMap<LinkId, Link>,
    /// It always exists. Until it has a connection, its output waits.
    current: LinkId,
    /// By the client's ids.
    streams: BTreeMap<u32, Stream>,
    last_stream: u32,
    /// When the client's present window of pings began, and how many it has had.
    pings: (Instant, usize),
    notices: Vec<Notice>,
    /// More than pings have passed since `take_activity`.
    active: bool,
    client_is_leaving: bool,
    /// Why the session is ending, once it is. Each stream is then answered with this.
    failure: Option<String>,
}

struct Link {
    peer: Peer,
    /// The client's id of each stream, by its id here.
    streams: BTreeMap<u32, u32>,
    last_stream: u32,
    /// One of its connections was broken off. containerd reads no more of that connection's frames, and these can then
    /// block the whole link (spdystream's `dataFrame`).
    suspect: bool,
}

impl Session {
    pub fn new(protocol: StreamProtocol, now: Instant) -> Self {
        Self {
            protocol,
            client: Peer::new(protocol, false),
            links: BTreeMap::from([(LinkId(0), Link::new(protocol))]),
            current: LinkId(0),
            streams: BTreeMap::new(),
            last_stream: 0,
            pings: (now, 0),
            notices: Vec::new(),
            active: false,
            client_is_leaving: false,
            failure: None,
        }
    }

    /// Takes all of `bytes`, and may overwrite them. After an error, that side is to be given up.
    pub fn receive(&mut self, from: Side, bytes: &mut [u8], now: Instant) -> Result<(), Error> {
        if now.saturating_duration_since(self.pings.0) >= PING_WINDOW {
            self.pings = (now, 0);
        }
        let mut input = Input::new(bytes);
        loop {
            let mut pings = 0;
            let Some(peer) = self.peer(from) else { return Ok(()) };
            let piece = peer.next(&mut input, &mut pings)?;
            let is_done = piece.is_none();
            match (from, piece) {
                (Side::Client, Some(piece)) => self.client_sent(piece)?,
                (Side::Backend(link), Some(piece)) => self.backend_sent(link, piece)?,
                (_, None) => {}
            }
            self.pings.1 += if from == Side::Client { pings } else { 0 };
            if self.pings.1 > MAX_PINGS && from == Side::Client {
                return Err(Error::TooManyPings);
            }
            if self.client.output.len().max(self.largest_link_output()) > MAX_OUTPUT {
                return Err(Error::Overflow);
            }
            if is_done {
                return Ok(());
            }
        }
    }

    fn client_sent(&mut self, piece: Piece<'_>) -> Result<(), Error> {
        match piece {
            Piece::Data { stream, fin, bytes } => {
                if let Some((link, id)) = self.route(stream) {
                    link.peer.send_data(id, fin, bytes);
                    self.note_sent(stream, Side::Client, fin, !bytes.is_empty());
                }
            }
            Piece::Control(Frame::SynStream { stream, fin, block }) => {
                let headers = self.client.header_reader.read(&block)?;
                self.open(stream, fin, &headers)?;
            }
            Piece::Control(Frame::Headers { stream, fin, block } | Frame::SynReply { stream, fin, block }) => {
                let headers = self.client.header_reader.read(&block)?;
                if let Some((link, id)) = self.route(stream) {
                    let block = link.peer.header_block(&headers);
                    link.peer.send(&Frame::Headers { stream: id, fin, block });
                    self.note_sent(stream, Side::Client, fin, true);
                }
            }
            Piece::Control(Frame::Reset { stream, status }) => {
                self.route(stream)
                    .into_iter()
                    .for_each(|(link, id)| link.peer.send(&Frame::Reset { stream: id, status }));
                self.remove(stream);
            }
            // A client's own pings have odd ids. The links get them too, which keeps their idle timeouts away.
            Piece::Control(ping @ Frame::Ping { id }) => {
                self.pings.1 += 1;
                if id % 2 == 1 {
                    self.client.send(&ping);
                    self.links.values_mut().for_each(|link| link.peer.send(&ping));
                }
            }
            Piece::Control(frame) => {
                self.client_is_leaving |= matches!(frame, Frame::GoAway { .. });
                self.links.values_mut().for_each(|link| link.peer.send(&frame));
            }
        }
        Ok(())
    }

    fn open(&mut self, id: u32, fin: bool, headers: &Headers) -> Result<(), Error> {
        if id.is_multiple_of(2) || id <= self.last_stream || id > MAX_STREAM_ID {
            return Err(Error::StreamId);
        }
        if self.streams.len() >= MAX_STREAMS {
            return Err(Error::TooManyStreams(MAX_STREAMS / 2));
        }
        (self.last_stream, self.active) = (id, true);
        let mut stream = Stream { client_finished: fin, ..Stream::new(headers, self.current) };
        if let Some(reason) = &self.failure {
            stream.abort(id, reason.as_bytes(), &mut self.client);
            return Ok(());
        }
        let mut can_resend = stream.headers.is_some();
        if let Some((partner_id, partner)) = self.streams.iter_mut().rev().find(|(_, other)| other.awaits(&stream)) {
            (stream.partner, partner.partner, stream.link) = (Some(*partner_id), Some(id), partner.link);
            can_resend &= partner.headers.is_some();
        } else {
            self.notices.extend(header(headers, "port").and_then(|port| port.parse().ok()).map(Notice::Port));
        }
        self.links.get_mut(&stream.link).into_iter().for_each(|link| link.open(id, &mut stream, headers));
        self.streams.insert(id, stream);
        if !can_resend {
            self.commit(id);
        }
        Ok(())
    }

    fn backend_sent(&mut self, from: LinkId, piece: Piece<'_>) -> Result<(), Error> {
        let Some(link) = self.links.get_mut(&from) else { return Ok(()) };
        let client_id = |link: &Link, stream| link.streams.get(&stream).copied();
        match piece {
            Piece::Data { stream, fin, bytes } => {
                client_id(link, stream).into_iter().for_each(|id| self.deliver(id, fin, bytes));
            }
            Piece::Control(Frame::SynReply { stream, fin, block }) => {
                let headers = link.peer.header_reader.read(&block)?;
                client_id(link, stream).into_iter().for_each(|id| self.reply(id, fin, &headers));
            }
            Piece::Control(Frame::Headers { stream, fin, block }) => {
                let headers = link.peer.header_reader.read(&block)?;
                if let Some(id) = client_id(link, stream) {
                    let block = self.client.header_block(&headers);
                    self.client.send(&Frame::Headers { stream: id, fin: false, block });
                    self.deliver(id, fin, &[]);
                }
            }
            // No runtime opens a stream, and two links could choose the same id.
            Piece::Control(Frame::SynStream { stream, block, .. }) => {
                link.peer.header_reader.read(&block)?;
                link.peer.send(&Frame::Reset { stream, status: CANCEL });
            }
            Piece::Control(Frame::Reset { stream, status }) => {
                if let Some(id) = client_id(link, stream) {
                    self.release_text(id);
                    self.client.send(&Frame::Reset { stream: id, status });
                    self.remove(id);
                }
            }
            Piece::Control(ping @ Frame::Ping { id }) if id.is_multiple_of(2) => link.peer.send(&ping),
            Piece::Control(Frame::Ping { .. }) => {}
            Piece::Control(Frame::GoAway { .. }) => {
                if from == self.current {
                    self.switch();
                }
                self.resend(from);
            }
            Piece::Control(frame) => self.client.send(&frame),
        }
        Ok(())
    }

    fn reply(&mut self, id: u32, fin: bool, headers: &Headers) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        // A stream that was sent twice is answered twice.
        if !std::mem::replace(&mut stream.replied, true) {
            let block = self.client.header_block(headers);
            self.client.send(&Frame::SynReply { stream: id, fin: false, block });
        }
        if !stream.is_error {
            self.commit(id);
        }
        self.deliver(id, fin, &[]);
    }

    /// Passes a backend's data on to the client.
    fn deliver(&mut self, id: u32, fin: bool, bytes: &[u8]) {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.replied && !stream.backend_finished) else {
            return;
        };
        let link = stream.link;
        match &mut stream.held {
            Some(held) => {
                held.extend(bytes);
                if held.len() > MAX_ERROR_BYTES {
                    self.client.send_data(id, fin, &stream.held.take().unwrap_or_default());
                } else if fin {
                    self.release_text(id);
                    self.client.send_data(id, true, &[]);
                }
            }
            None => self.client.send_data(id, fin, bytes),
        }
        self.note_sent(id, Side::Backend(link), fin, fin || !bytes.is_empty());
    }

    /// Judges the text of an error stream that has ended, and sends it to the client or withholds it.
    fn release_text(&mut self, id: u32) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let text = stream.held.take().unwrap_or_default();
        if !concerns_one_connection(&text) {
            return self.client.send_data(id, false, &text);
        }
        self.links.get_mut(&stream.link).into_iter().for_each(|link| link.suspect = true);
        self.notices.push(Notice::Withheld(String::from_utf8_lossy(&text).into_owned()));
    }

    fn note_sent(&mut self, id: u32, by: Side, fin: bool, has_effect: bool) {
        if has_effect {
            self.active = true;
            self.commit(id);
        }
        let Some(stream) = self.streams.get_mut(&id) else { return };
        *(if by == Side::Client { &mut stream.client_finished } else { &mut stream.backend_finished }) |= fin;
        if stream.client_finished && stream.backend_finished {
            self.remove(id);
        }
    }

    /// Ties the stream and its partner to their link.
    fn commit(&mut self, id: u32) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.headers = None;
        if let Some(partner) = stream.partner.and_then(|partner| self.streams.get_mut(&partner)) {
            partner.headers = None;
        }
    }

    fn remove(&mut self, id: u32) -> Option<Stream> {
        self.commit(id);
        let stream = self.streams.remove(&id)?;
        self.links.get_mut(&stream.link)?.streams.remove(&stream.link_stream);
        Some(stream)
    }

    /// A stream's link, and its id there.
    fn route(&mut self, id: u32) -> Option<(&mut Link, u32)> {
        let stream = self.streams.get(&id)?;
        Some((self.links.get_mut(&stream.link)?, stream.link_stream))
    }

    /// Moves the pairs that `from` has not answered to the current link.
    fn resend(&mut self, from: LinkId) {
        for (id, stream) in self.streams.iter_mut().filter(|(_, stream)| stream.link == from) {
            let Some(headers) = stream.headers.clone() else { continue };
            if let Some(old) = self.links.get_mut(&from) {
                old.streams.remove(&stream.link_stream);
                old.peer.send(&Frame::Reset { stream: stream.link_stream, status: CANCEL });
            }
            stream.link = self.current;
            self.links.get_mut(&self.current).into_iter().for_each(|link| link.open(*id, stream, &headers));
        }
    }

    /// Makes a new link the current one. Open pairs finish where they are.
    pub fn switch(&mut self) -> LinkId {
        let old = self.current;
        self.current = LinkId(old.0 + 1);
        self.links.insert(self.current, Link::new(self.protocol));
        if self.is_suspect(old) {
            self.resend(old);
        }
        self.current
    }

    /// Gives up a link. Returns how many connections were open on it, which the client now sees closed.
    pub fn lose(&mut self, link: LinkId) -> usize {
        if link == self.current {
            self.switch();
        }
        self.resend(link);
        let ids = Vec::from_iter(self.links.get(&link).iter().flat_map(|link| link.streams.values().copied()));
        let mut cut = 0;
        for id in ids {
            self.release_text(id);
            if let Some(stream) = self.remove(id) {
                cut += usize::from(!stream.is_error && !stream.backend_finished);
                stream.abort(id, &[], &mut self.client);
            }
        }
        self.links.remove(&link);
        cut
    }

    /// Ends each connection with `reason`, which kubectl prints, and also each later one. False if none was open.
    pub fn fail(&mut self, reason: &str) -> bool {
        let reason = self.failure.insert(format!("apilb: {reason}"));
        self.links.values_mut().for_each(|link| link.streams.clear());
        let streams = std::mem::take(&mut self.streams);
        streams.iter().for_each(|(id, stream)| stream.abort(*id, reason.as_bytes(), &mut self.client));
        !streams.is_empty()
    }

    /// The last frames for a side.
    pub fn say_goodbye(&mut self, to: Side) {
        let (last_stream, reason) = match to {
            Side::Client => (self.last_stream, self.failure.clone().unwrap_or_default()),
            Side::Backend(_) => (0, String::new()),
        };
        self.peer(to).into_iter().for_each(|peer| peer.say_goodbye(last_stream, &reason));
    }

    pub fn output(&self, to: Side) -> &[u8] {
        match to {
            Side::Client => self.client.output.bytes(),
            Side::Backend(link) => self.links.get(&link).map_or(&[], |link| link.peer.output.bytes()),
        }
    }

    /// Drops bytes that have been sent from the front of a side's output.
    pub fn consume(&mut self, to: Side, count: usize) {
        self.peer(to).into_iter().for_each(|peer| peer.output.consume(count));
    }

    /// For output that is about to wait: keeps it in storage of its own size.
    pub fn shrink(&mut self) {
        self.client.output.shrink();
        self.links.values_mut().for_each(|link| link.peer.output.shrink());
    }

    /// Whether a side may be read now.
    pub fn has_room_for(&self, from: Side) -> bool {
        HIGH_WATER > if from == Side::Client { self.largest_link_output() } else { self.client.output.len() }
    }

    fn largest_link_output(&self) -> usize {
        self.links.values().map(|link| link.peer.output.len()).max().unwrap_or(0)
    }

    fn peer(&mut self, side: Side) -> Option<&mut Peer> {
        match side {
            Side::Client => Some(&mut self.client),
            Side::Backend(link) => self.links.get_mut(&link).map(|link| &mut link.peer),
        }
    }

    pub fn current(&self) -> LinkId {
        self.current
    }

    /// Whether a link carries nothing, and will be given nothing more.
    pub fn is_spent(&self, link: LinkId) -> bool {
        link != self.current && self.links.get(&link).is_none_or(|link| link.streams.is_empty())
    }

    /// Whether a link may have stopped reading, since one of its connections was broken off.
    pub fn is_suspect(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.suspect)
    }

    /// Whether the client has said that it opens no more streams.
    pub fn client_is_leaving(&self) -> bool {
        self.client_is_leaving
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Whether more than pings have passed since the last call.
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.active)
    }
}

impl Link {
    fn new(protocol: StreamProtocol) -> Self {
        Self { peer: Peer::new(protocol, true), streams: BTreeMap::new(), last_stream: 0, suspect: false }
    }

    fn open(&mut self, id: u32, stream: &mut Stream, headers: &Headers) {
        self.last_stream = if id > self.last_stream { id } else { self.last_stream.saturating_add(2) };
        stream.link_stream = self.last_stream;
        self.streams.insert(stream.link_stream, id);
        let block = self.peer.header_block(headers);
        self.peer.send(&Frame::SynStream { stream: stream.link_stream, fin: false, block });
        self.peer.send_data(stream.link_stream, stream.client_finished, &[]);
    }
}
