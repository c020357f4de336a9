//! `kubectl exec`: Kubernetes' channel protocol, versions 4 and 5, over SPDY streams or WebSocket messages.

use std::collections::BTreeMap;
use std::io;

use bytes::{Bytes, BytesMut};
use serde_json::json;

use super::api::{Query, Request};
use super::pod::Command;
use super::reply::{Answer, Status};
use super::upgrade::{self, Pipe, Protocols, Spdy, SpdyEvent};

const PROTOCOLS: Protocols =
    Protocols { spdy: &["v4.channel.k8s.io"], websocket: &["v5.channel.k8s.io", "v4.channel.k8s.io"] };
/// Version 5's message that closes the input channel.
const CLOSE_STDIN: [u8; 2] = [255, Channel::Stdin as u8];

/// The number leads a WebSocket message.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Channel {
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
    Error = 3,
    Resize = 4,
}

pub fn start(request: Request) -> Answer {
    let query = Query::of(&request);
    let words: Vec<_> = query.all("command").collect();
    if words.is_empty() {
        return Err(Status::bad_request("you must specify at least one command for the container"));
    }
    let command = Command::new(&words);
    let terminal = query.flag("tty");
    let wanted = [
        (Channel::Stdin, query.flag("stdin")),
        (Channel::Stdout, query.flag("stdout")),
        (Channel::Stderr, query.flag("stderr") && !terminal),
        (Channel::Error, true),
        (Channel::Resize, terminal),
    ];
    let channels = wanted.into_iter().filter_map(|(channel, wanted)| wanted.then_some(channel)).collect();
    upgrade::accept(request, &PROTOCOLS, async move |pipe| Session::open(pipe, channels).await?.run(command).await)
}

struct Session {
    channels: Vec<Channel>,
    transport: Transport,
}

enum Transport {
    Spdy { spdy: Box<Spdy>, streams: BTreeMap<Channel, u32> },
    WebSocket(Pipe),
}

impl Session {
    async fn open(pipe: Pipe, channels: Vec<Channel>) -> io::Result<Self> {
        if matches!(pipe, Pipe::WebSocket(_)) {
            return Ok(Self { channels, transport: Transport::WebSocket(pipe) });
        }
        let (mut spdy, mut streams) = (Box::new(Spdy::new(pipe)), BTreeMap::new());
        while !channels.iter().all(|channel| streams.contains_key(channel)) {
            let SpdyEvent::Opened { stream, headers } = spdy.next().await? else { continue };
            let channel = match upgrade::header(&headers, "streamtype") {
                "stdin" => Channel::Stdin,
                "stdout" => Channel::Stdout,
                "stderr" => Channel::Stderr,
                "error" => Channel::Error,
                "resize" => Channel::Resize,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
            streams.insert(channel, stream);
        }
        spdy.expect_no_more_streams();
        Ok(Self { channels, transport: Transport::Spdy { spdy, streams } })
    }

    async fn run(mut self, command: Command) -> io::Result<()> {
        let terminal = self.channels.contains(&Channel::Resize);
        let mut reading = command.copies && self.channels.contains(&Channel::Stdin);
        while reading {
            let (mut input, last) = self.read().await?;
            // A terminal's input ends with Ctrl-C or Ctrl-D.
            let end = input.iter().take_while(|_| terminal).position(|byte| matches!(byte, 3 | 4));
            input.truncate(end.unwrap_or(input.len()));
            reading = !last && end.is_none();
            self.print(Channel::Stdout, input, terminal).await?;
        }
        self.print(Channel::Stdout, command.stdout.into(), terminal).await?;
        self.print(if terminal { Channel::Stdout } else { Channel::Stderr }, command.stderr.into(), terminal).await?;
        self.write(Channel::Error, status(command.code).into()).await?;
        self.close().await
    }

    /// The next input, and whether it is the last.
    async fn read(&mut self) -> io::Result<(Bytes, bool)> {
        loop {
            match &mut self.transport {
                Transport::Spdy { spdy, streams } => match (spdy.next().await?, streams[&Channel::Stdin]) {
                    (SpdyEvent::Data { stream, payload, fin }, stdin) if stream == stdin => return Ok((payload, fin)),
                    (SpdyEvent::Reset { stream }, stdin) if stream == stdin => return Ok((Bytes::new(), true)),
                    _ => {}
                },
                Transport::WebSocket(pipe) => {
                    let mut message = BytesMut::new();
                    pipe.read(&mut message).await?;
                    if message[..] == CLOSE_STDIN {
                        return Ok((Bytes::new(), true));
                    } else if message.first() == Some(&(Channel::Stdin as u8)) {
                        return Ok((message.freeze().slice(1..), false));
                    }
                }
            }
        }
    }

    async fn print(&mut self, channel: Channel, bytes: Bytes, terminal: bool) -> io::Result<()> {
        if !terminal {
            return self.write(channel, bytes).await;
        }
        // In pieces, so that none outgrows a frame as its line ends double.
        for piece in bytes.chunks(1 << 16) {
            let lines: Vec<_> = piece.split(|byte| matches!(byte, b'\r' | b'\n')).collect();
            self.write(channel, lines.join(&b"\r\n"[..]).into()).await?;
        }
        Ok(())
    }

    async fn write(&mut self, channel: Channel, bytes: Bytes) -> io::Result<()> {
        match &mut self.transport {
            _ if bytes.is_empty() || !self.channels.contains(&channel) => Ok(()),
            Transport::Spdy { spdy, streams } => spdy.write(streams[&channel], bytes, false).await,
            Transport::WebSocket(pipe) => pipe.write([&[channel as u8], &bytes[..]].concat()).await,
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        match &mut self.transport {
            Transport::Spdy { spdy, streams } => {
                for &stream in streams.values() {
                    spdy.write(stream, Bytes::new(), true).await?;
                }
                spdy.pipe.close().await
            }
            Transport::WebSocket(pipe) => pipe.close().await,
        }
    }
}

fn status(code: u8) -> String {
    let status = match code {
        0 => json!({ "metadata": {}, "status": "Success" }),
        code => json!({
            "metadata": {}, "status": "Failure", "reason": "NonZeroExitCode",
            "message": format!("command terminated with non-zero exit code: {code}"),
            "details": { "causes": [{ "reason": "ExitCode", "message": code.to_string() }] },
        }),
    };
    status.to_string()
}
