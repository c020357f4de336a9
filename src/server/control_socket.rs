//! The control socket and its file.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{UnixListener, UnixStream};

use crate::disk;
use crate::net::{Task, spawn_task};
use crate::telemetry::panics::critical;

/// The listening Unix socket. Dropping it removes its file, unless a successor has taken it over.
pub(super) struct ControlSocket {
    pub path: PathBuf,
    listener: Rc<UnixListener>,
    serving: Option<Task>,
    owns_file: bool,
}

impl ControlSocket {
    pub(crate) fn open(path: &Path, inherited: Option<(PathBuf, OwnedFd)>) -> Result<Self, String> {
        let inherited = inherited.filter(|(theirs, _)| theirs == path).map(|(_, socket)| socket);
        let owns_file = inherited.is_none();
        let listener = inherited
            .map_or_else(|| disk::with_timeout(path, bind), Ok)
            .and_then(|socket| UnixListener::from_std(socket.into()));
        let listener = listener.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::AddrInUse => {
                    "another apilb runs with it, or the path is no socket; use `apilb handover`, or another path"
                }
                _ => "choose a short path in a directory that apilb's user can write to",
            };
            format!("cannot open the control socket {}: {error}\nfix: {fix}", path.display())
        })?;
        Ok(Self { path: path.into(), listener: Rc::new(listener), serving: None, owns_file })
    }

    /// Gives each connection to `on_connection`.
    pub(crate) fn serve(&mut self, on_connection: impl Fn(UnixStream) + 'static) {
        let listener = self.listener.clone();
        self.owns_file = true;
        self.serving = Some(spawn_task(critical("control socket", async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => on_connection(stream),
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        })));
    }

    pub(crate) fn leave_to_successor(mut self) {
        self.owns_file = false;
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.owns_file {
            let _ = disk::with_timeout(&self.path, |path| std::fs::remove_file(path));
        }
    }
}

fn bind(path: &Path) -> io::Result<OwnedFd> {
    if let Some(folder) = path.parent() {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let is_socket = std::fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    // A socket that refuses connections was left by a process that was killed.
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refused) {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    // The file takes the socket's mode, so there is no moment at which others can connect.
    rustix::fs::fchmod(&socket, rustix::fs::Mode::from_raw_mode(0o600))?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(128)?;
    Ok(socket.into())
}
