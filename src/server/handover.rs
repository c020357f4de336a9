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

use super::control::Line;
use super::door::Key;
use super::process::{Phase, Process};
use crate::config::HostPort;

const VARIABLE: &str = "APILB_HANDOVER";
const PATIENCE: Duration = Duration::from_secs(30);
const PACKET: usize = 64 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    Door(Key),
    Control(PathBuf),
    /// A socket on which the old process goes on answering about its backends.
    Line,
    Drain {
        pool: String,
        backend: String,
    },
    Done,
    Serving,
    Failed(String),
}

/// What a process inherits.
#[derive(Default)]
pub struct Estate {
    pub doors: Vec<(Key, OwnedFd)>,
    pub control: Option<(PathBuf, OwnedFd)>,
    pub line: Option<OwnedFd>,
    pub drains: Vec<(String, HostPort)>,
}

/// The process that started this one to take over from it.
pub struct Predecessor {
    channel: Socket,
    estate: Estate,
}

/// Returns the new process's id once it serves. On an error, this one carries on.
pub async fn hand_over(process: &Rc<Process>, binary: Option<PathBuf>) -> Result<u32, String> {
    let _changing = process.changing.lock().await;
    let own = process.binary.clone().ok_or("only `apilb run` can hand over")?;
    if process.phase.get() != Phase::Serving {
        return Err("this process is stopping".into());
    }
    if std::process::id() == 1 {
        return Err(
            "this is a container's first process, whose end would end the new one too\nfix: replace the container"
                .into(),
        );
    }
    let binary = binary.unwrap_or(own);
    let (items, line) = items(process).map_err(|error| format!("cannot copy the sockets: {error}"))?;
    let started = tokio::task::spawn_blocking(move || start_successor(&binary, &items)).await;
    let pid = started
        .map_err(|error| error.to_string())?
        .inspect_err(|error| tracing::error!(error, "handover failed; this process carries on"))?;
    let _ = sd_notify::notify(&[sd_notify::NotifyState::MainPid(pid)]);
    process.phase.set(Phase::Stopping);
    process.successor.set(Some(pid));
    tokio::task::spawn_local(line.serve_successor(process.clone()));
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        let _ = std::thread::Builder::new().spawn(move || follow_to_the_grave(pid));
    }
    process.close_ports(true);
    process.control.take().into_iter().for_each(super::control::ControlSocket::leave_to_successor);
    process.handed_over.notify_one();
    tracing::info!(
        successor = pid,
        connections = process.workers.connections(),
        "handed over; finishing the open streams"
    );
    Ok(pid)
}

/// systemd cannot see the death of a main process that is our child, and so would not restart the service. Once we are
/// gone, the unreaped child passes to systemd.
fn follow_to_the_grave(successor: u32) {
    let Some(pid) = Pid::from_raw(successor as i32) else { return };
    let ended = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    if ended.is_ok_and(|status| status.is_some_and(|status| status.exit_status() != Some(0))) {
        tracing::error!(successor, "the new process died; ending too, so that the service is restarted");
        crate::telemetry::log::flush();
        std::process::exit(1);
    }
}

type Item = (Message, Option<OwnedFd>);

fn items(process: &Process) -> io::Result<(Vec<Item>, Line)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    let mut items = vec![(Message::Line, Some(theirs.into()))];
    for door in process.doors() {
        items.push((Message::Door(door.key.clone()), Some(door.as_fd().try_clone_to_owned()?)));
    }
    if let Some(control) = &*process.control.borrow() {
        items.push((Message::Control(control.path.clone()), Some(control.as_fd().try_clone_to_owned()?)));
    }
    for pool in process.pools() {
        let drain =
            |backend: HostPort| (Message::Drain { pool: pool.name.to_string(), backend: backend.to_string() }, None);
        items.extend(pool.drained().into_iter().map(drain));
    }
    items.push((Message::Done, None));
    Ok((items, Line::new(ours.into())?))
}

fn start_successor(binary: &Path, items: &[Item]) -> Result<u32, String> {
    let spawn = || {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        ours.set_read_timeout(Some(PATIENCE)).and(ours.set_write_timeout(Some(PATIENCE)))?;
        let stdin = Stdio::from(OwnedFd::from(theirs));
        io::Result::Ok((
            Command::new(binary).args(std::env::args_os().skip(1)).env(VARIABLE, "1").stdin(stdin).spawn()?,
            ours,
        ))
    };
    let (mut child, channel) = spawn().map_err(|error| format!("cannot start {}: {error}", binary.display()))?;
    let sent = items
        .iter()
        .try_for_each(|(message, descriptor)| send(&channel, message, descriptor.as_ref().map(AsFd::as_fd)));
    let answer = sent.and_then(|()| receive(&channel));
    if let Ok((Some(Message::Serving), _)) = answer {
        return Ok(child.id());
    }
    let _ = child.kill();
    let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
    Err(match answer {
        Ok((Some(Message::Failed(why)), _)) => format!("the new process did not start:\n{why}"),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            format!("{} was not serving after {PATIENCE:?}", binary.display())
        }
        _ => format!("{} ended before it served ({status})", binary.display()),
    })
}

impl Predecessor {
    /// None unless this process was started by a handover.
    pub fn find() -> io::Result<Option<Self>> {
        if std::env::var_os(VARIABLE).is_none() {
            return Ok(None);
        }
        let (channel, mut estate) = (Socket::from(io::stdin().as_fd().try_clone_to_owned()?), Estate::default());
        loop {
            match receive(&channel)? {
                (Some(Message::Door(key)), Some(socket)) => estate.doors.push((key, socket)),
                (Some(Message::Control(path)), Some(socket)) => estate.control = Some((path, socket)),
                (Some(Message::Drain { pool, backend }), _) => {
                    estate.drains.extend(backend.parse().map(|backend| (pool, backend)))
                }
                (Some(Message::Line), socket) => estate.line = socket,
                (Some(Message::Done), _) => return Ok(Some(Self { channel, estate })),
                _ => {}
            }
        }
    }

    pub(super) fn estate(&mut self) -> Estate {
        std::mem::take(&mut self.estate)
    }

    /// Tells it that this process serves, or why not.
    pub fn report(self, error: Option<&str>) -> io::Result<()> {
        let message = error.map_or(Message::Serving, |error| Message::Failed(error.chars().take(PACKET / 8).collect()));
        send(&self.channel, &message, None)
    }
}

fn send(channel: &Socket, message: &Message, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    sendmsg(channel, &[IoSlice::new(&serde_json::to_vec(message)?)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive(channel: &Socket) -> io::Result<(Option<Message>, Option<OwnedFd>)> {
    let (mut packet, mut space) = (vec![0; PACKET], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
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
