//! Passes the listening sockets to a new process, so that no connection is refused while the binary changes.
//!
//! The two talk over a packet socket that is the new process's standard input. The old one sends a JSON packet for
//! each item, with its descriptor if it has one; the new one answers once. Both ends may be different versions, so
//! these messages only ever gain variants, and an unknown one is skipped.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::access::Block;
use super::control::ControlConn;
use super::control_socket::ControlSocket;
use super::drains::Drain;
use super::listen_socket::SocketKey;
use super::process::{Process, ProcessPhase};
use super::state_file::Commanded;
use crate::disk;
use crate::telemetry::{log, panics};

const HANDOVER_VARIABLE: &str = "APILB_HANDOVER";
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PACKET_BYTES: usize = 64 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum HandoverMessage {
    #[serde(rename = "door")]
    ListenSocket(SocketKey),
    Control(PathBuf),
    /// A socket on which the old process goes on answering about its backends, and is told of access rules.
    #[serde(rename = "line")]
    ControlConn,
    Drain(Drain),
    /// The old process takes access rules on its `ControlConn`. The release sends it none without this.
    TakesRules,
    Block(Block),
    /// A block for one pool. A version that does not know of those must skip it, and not apply it to every pool.
    PoolBlock(Block),
    Done,
    Serving,
    Failed(String),
}

/// What a process inherits from its predecessor.
#[derive(Default)]
pub(crate) struct Inherited {
    pub sockets: Vec<(SocketKey, OwnedFd)>,
    pub control: Option<(PathBuf, OwnedFd)>,
    pub control_conn: Option<OwnedFd>,
    pub commanded: Commanded,
}

/// The old process, as the new one sees it until the handover is complete.
pub(crate) struct Predecessor {
    channel: Socket,
    inherited: Inherited,
}

/// Returns once the new process serves, with its id and the connection on which it will ask this one. On an error, this one carries on.
pub(crate) async fn hand_over(process: &Rc<Process>, binary: Option<PathBuf>) -> Result<(u32, ControlConn), String> {
    let _changing = process.changing.lock().await;
    let own = process.binary.clone().ok_or("only `apilb run` can hand over")?;
    if process.phase.get() != ProcessPhase::Serving {
        return Err("this process is stopping".into());
    }
    if std::process::id() == 1 {
        return Err(
            "this is a container's first process, whose end would end the new one too\nfix: replace the container"
                .into(),
        );
    }
    if let [address, ..] = process.awaited_ports()[..] {
        return Err(format!(
            "this process still waits for {address}\nfix: restart it, or hand over once it has the port"
        ));
    }
    let binary = binary.unwrap_or(own);
    let (packets, control_conn) = packets(process).map_err(|error| format!("cannot copy the sockets: {error}"))?;
    let started = tokio::task::spawn_blocking(move || start_successor(&binary, &packets)).await;
    let pid = started
        .map_err(|error| error.to_string())?
        .inspect_err(|error| tracing::error!(error, "handover failed; this process carries on"))?;
    let _ = sd_notify::notify(&[sd_notify::NotifyState::MainPid(pid)]);
    process.successor.set(Some(pid));
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        let _ = panics::spawn_critical_thread("successor".into(), move || exit_if_successor_dies(pid));
    }
    process.leave_ports();
    process.control.take().into_iter().for_each(ControlSocket::leave_to_successor);
    tracing::info!(
        successor = pid,
        connections = process.workers.connections(),
        "handed over; finishing the open streams"
    );
    Ok((pid, control_conn))
}

/// Ends this process if the successor dies. systemd cannot see the death of a main process that is our child, and so
/// would not restart the service. Once we are gone, the unreaped child passes to systemd.
fn exit_if_successor_dies(successor: u32) {
    let Some(pid) = Pid::from_raw(successor as i32) else { return };
    let ended = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    if ended.is_ok_and(|status| status.is_some_and(|status| status.exit_status() != Some(0))) {
        tracing::error!(successor, "the new process died; ending too, so that the service is restarted");
        log::flush();
        std::process::exit(1);
    }
}

/// A message, with the descriptor that travels with it.
type Packet = (HandoverMessage, Option<OwnedFd>);

fn packets(process: &Process) -> io::Result<(Vec<Packet>, ControlConn)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let mut packets = vec![(HandoverMessage::ControlConn, Some(theirs.into()))];
    for socket in process.sockets() {
        let descriptor = socket.descriptor().map(|descriptor| descriptor.try_clone_to_owned()).transpose()?;
        packets.push((HandoverMessage::ListenSocket(socket.key.clone()), descriptor));
    }
    if let Some(control) = &*process.control.borrow() {
        packets.push((HandoverMessage::Control(control.path.clone()), Some(control.as_fd().try_clone_to_owned()?)));
    }
    let Commanded { drains, blocks } = process.commanded();
    let block = |block: Block| match block.pool {
        None => HandoverMessage::Block(block),
        Some(_) => HandoverMessage::PoolBlock(block),
    };
    let messages = drains.into_iter().map(HandoverMessage::Drain).chain(blocks.into_iter().map(block));
    packets.extend(messages.chain([HandoverMessage::TakesRules]).map(|message| (message, None)));
    packets.push((HandoverMessage::Done, None));
    Ok((packets, ControlConn::new(ours.into())?))
}

fn start_successor(binary: &Path, packets: &[Packet]) -> Result<u32, String> {
    let spawn = |binary: &Path| {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        ours.set_read_timeout(Some(HANDOVER_TIMEOUT)).and(ours.set_write_timeout(Some(HANDOVER_TIMEOUT)))?;
        // The successor inherits the ports, so one that it cannot bind is a mistake in the file.
        let arguments = std::env::args_os().skip(1).filter(|argument| argument != "--wait-for-port");
        let stdin = Stdio::from(OwnedFd::from(theirs));
        io::Result::Ok((Command::new(binary).args(arguments).env(HANDOVER_VARIABLE, "1").stdin(stdin).spawn()?, ours))
    };
    let (mut child, channel) =
        disk::with_timeout(binary, spawn).map_err(|error| format!("cannot start {}: {error}", binary.display()))?;
    let sent = packets
        .iter()
        .try_for_each(|(message, descriptor)| send(&channel, message, descriptor.as_ref().map(AsFd::as_fd)));
    let answer = sent.and_then(|()| receive(&channel));
    if let Ok((Some(HandoverMessage::Serving), _)) = answer {
        return Ok(child.id());
    }
    let _ = child.kill();
    let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
    Err(match answer {
        Ok((Some(HandoverMessage::Failed(why)), _)) => format!("the new process did not start:\n{why}"),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            format!("{} was not serving after {HANDOVER_TIMEOUT:?}", binary.display())
        }
        _ => format!("{} ended before it served ({status})", binary.display()),
    })
}

impl Predecessor {
    /// None unless this process was started by a handover.
    pub(crate) fn find() -> io::Result<Option<Self>> {
        if std::env::var_os(HANDOVER_VARIABLE).is_none() {
            return Ok(None);
        }
        let (channel, mut inherited) = (Socket::from(io::stdin().as_fd().try_clone_to_owned()?), Inherited::default());
        loop {
            match receive(&channel)? {
                (Some(HandoverMessage::ListenSocket(key)), Some(socket)) => inherited.sockets.push((key, socket)),
                (Some(HandoverMessage::Control(path)), Some(socket)) => inherited.control = Some((path, socket)),
                (Some(HandoverMessage::Drain(drain)), _) => inherited.commanded.drains.push(drain),
                (Some(HandoverMessage::ControlConn), socket) => inherited.control_conn = socket,
                (Some(HandoverMessage::Block(block) | HandoverMessage::PoolBlock(block)), _) => {
                    inherited.commanded.blocks.push(block)
                }
                (Some(HandoverMessage::Done), _) => return Ok(Some(Self { channel, inherited })),
                _ => {}
            }
        }
    }

    pub(super) fn inherited(&mut self) -> Inherited {
        std::mem::take(&mut self.inherited)
    }

    /// Tells the old process that this one serves, or why it does not.
    pub(crate) fn report(self, error: Option<&str>) -> io::Result<()> {
        let message = error.map_or(HandoverMessage::Serving, |error| {
            HandoverMessage::Failed(error.chars().take(MAX_PACKET_BYTES / 8).collect())
        });
        send(&self.channel, &message, None)
    }
}

fn send(channel: &Socket, message: &HandoverMessage, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    sendmsg(channel, &[IoSlice::new(&serde_json::to_vec(message)?)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive(channel: &Socket) -> io::Result<(Option<HandoverMessage>, Option<OwnedFd>)> {
    let (mut packet, mut space) =
        (vec![0; MAX_PACKET_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        recvmsg(channel, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((serde_json::from_slice(&packet[..received.bytes]).ok(), descriptor))
}
