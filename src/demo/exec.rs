//! `kubectl exec`: Kubernetes' channel protocol, versions 4 and 5, over SPDY streams or WebSocket messages.

use std::collections::BTreeMap;
use std::io;

use bytes::{Bytes, BytesMut};
use serde_json::json;

use super::pod::PodCommand;
use super::reply::{ApiError, ApiResult};
use super::request::{ApiRequest, QueryParams};
use super::upgrade::{self, SpdyEvent, SpdyServer, Subprotocols, UpgradedConn};

const PROTOCOLS: Subprotocols =
    Subprotocols { spdy: &["v4.channel.k8s.io"], websocket: &["v5.channel.k8s.io", "v4.channel.k8s.io"] };
/// Version 5's message that closes the input channel.
const CLOSE_STDIN: [u8; 2] = [255, ExecChannel::Stdin as u8];

/// Over WebSocket, the channel's number is the first byte of each message.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ExecChannel {
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
    Error = 3,
    Resize = 4,
}

pub(crate) fn start(request: ApiRequest) -> ApiResult {
    let query = QueryParams::of(&request);
    let words: Vec<_> = query.all("command").collect();
    if words.is_empty() {
        return Err(ApiError::bad_request("you must specify at least one command for the container"));
    }
    let command = PodCommand::new(&words);
    let terminal = query.flag("tty");
    let wanted = [
        (ExecChannel::Stdin, query.flag("stdin")),
        (ExecChannel::Stdout, query.flag("stdout")),
        (ExecChannel::Stderr, query.flag("stderr") && !terminal),
        (ExecChannel::Error, true),
        (ExecChannel::Resize, terminal),
    ];
    let channels = wanted.into_iter().filter_map(|(channel, wanted)| wanted.then_some(channel)).collect();
    upgrade::accept(request, &PROTOCOLS, async move |conn| ExecServer::open(conn, channels).await?.run(command).await)
}

struct ExecServer {
    channels: Vec<ExecChannel>,
    transport: ExecTransport,
}

enum ExecTransport {
    Spdy { spdy: Box<SpdyServer>, streams: BTreeMap<ExecChannel, u32> },
    WebSocket(UpgradedConn),
}

impl ExecServer {
    async fn open(conn: UpgradedConn, channels: Vec<ExecChannel>) -> io::Result<Self> {
        if matches!(conn, UpgradedConn::WebSocket(_)) {
            return Ok(Self { channels, transport: ExecTransport::WebSocket(conn) });
        }
        let (mut spdy, mut streams) = (Box::new(SpdyServer::new(conn)), BTreeMap::new());
        while !channels.iter().all(|channel| streams.contains_key(channel)) {
            let SpdyEvent::Opened { stream, headers } = spdy.next().await? else { continue };
            let channel = match upgrade::header(&headers, "streamtype") {
                "stdin" => ExecChannel::Stdin,
                "stdout" => ExecChannel::Stdout,
                "stderr" => ExecChannel::Stderr,
                "error" => ExecChannel::Error,
                "resize" => ExecChannel::Resize,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
            streams.insert(channel, stream);
        }
        spdy.expect_no_more_streams();
        Ok(Self { channels, transport: ExecTransport::Spdy { spdy, streams } })
    }

    async fn run(mut self, command: PodCommand) -> io::Result<()> {
        let terminal = self.channels.contains(&ExecChannel::Resize);
        let mut reading = command.echoes_stdin && self.channels.contains(&ExecChannel::Stdin);
        while reading {
            let (mut input, last) = self.read().await?;
            // A terminal's input ends with Ctrl-C or Ctrl-D.
            let end = if terminal { input.iter().position(|byte| matches!(byte, 3 | 4)) } else { None };
            input.truncate(end.unwrap_or(input.len()));
            reading = !last && end.is_none();
            self.print(ExecChannel::Stdout, input, terminal).await?;
        }
        self.print(ExecChannel::Stdout, command.stdout.into(), terminal).await?;
        self.print(if terminal { ExecChannel::Stdout } else { ExecChannel::Stderr }, command.stderr.into(), terminal)
            .await?;
        self.write(ExecChannel::Error, status(command.code).into()).await?;
        self.close().await
    }

    /// The next input, and whether it is the last.
    async fn read(&mut self) -> io::Result<(Bytes, bool)> {
        loop {
            match &mut self.transport {
                ExecTransport::Spdy { spdy, streams } => match (spdy.next().await?, streams[&ExecChannel::Stdin]) {
                    (SpdyEvent::Data { stream, payload, fin }, stdin) if stream == stdin => return Ok((payload, fin)),
                    (SpdyEvent::Reset { stream }, stdin) if stream == stdin => return Ok((Bytes::new(), true)),
                    _ => {}
                },
                ExecTransport::WebSocket(conn) => {
                    let mut message = BytesMut::new();
                    conn.read(&mut message).await?;
                    if message[..] == CLOSE_STDIN {
                        return Ok((Bytes::new(), true));
                    } else if message.first() == Some(&(ExecChannel::Stdin as u8)) {
                        return Ok((message.freeze().slice(1..), false));
                    }
                }
            }
        }
    }

    async fn print(&mut self, channel: ExecChannel, bytes: Bytes, terminal: bool) -> io::Result<()> {
        if !terminal {
            return self.write(channel, bytes).await;
        }
        // Each line end becomes CRLF, which can double the size. Chunks keep the result within one frame.
        for piece in bytes.chunks(1 << 16) {
            let lines: Vec<_> = piece.split(|byte| matches!(byte, b'\r' | b'\n')).collect();
            self.write(channel, lines.join(&b"\r\n"[..]).into()).await?;
        }
        Ok(())
    }

    async fn write(&mut self, channel: ExecChannel, bytes: Bytes) -> io::Result<()> {
        match &mut self.transport {
            _ if bytes.is_empty() || !self.channels.contains(&channel) => Ok(()),
            ExecTransport::Spdy { spdy, streams } => spdy.write(streams[&channel], bytes, false).await,
            ExecTransport::WebSocket(conn) => conn.write([&[channel as u8], &bytes[..]].concat()).await,
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        match &mut self.transport {
            ExecTransport::Spdy { spdy, streams } => {
                for &stream in streams.values() {
                    spdy.write(stream, Bytes::new(), true).await?;
                }
                spdy.conn.close().await
            }
            ExecTransport::WebSocket(conn) => conn.close().await,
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
