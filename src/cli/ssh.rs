//! The way to another host's control socket: the operator's own `ssh`, which runs `apilb bridge` there.
//!
//! The bridge passes each line of its input to the socket, and prints the answer. So one login serves a whole command.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use serde_json::{Value, json};

use crate::server::control::{self, ANSWER_TIMEOUT, ControlRequest, MAX_LINE_BYTES};
use crate::text::printable;

/// So that a host which is down, or goes down, fails the command in seconds.
const SSH_OPTIONS: [&str; 3] = ["-T", "-oConnectTimeout=10", "-oServerAliveInterval=5"];
/// Added to the time for an answer, for typing a password or touching a key.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
/// For the rest of ssh's own message, once its output has ended.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_MESSAGE_BYTES: usize = 2000;

pub(super) struct SshSession {
    ssh: Child,
    /// The host and the command that runs there, for the operator to try by hand.
    arguments: String,
    answers: Receiver<Result<Value, String>>,
    /// The end of standard error, once that has closed.
    message: Receiver<Vec<u8>>,
    /// What came from `message`, for each call after the session has ended.
    said: Vec<u8>,
}

impl SshSession {
    /// `bridge` is the command to run on `host`, word by word.
    pub(super) fn open(host: &str, bridge: &[String]) -> Result<Self, String> {
        let bridge = shlex::try_join(bridge.iter().map(String::as_str)).map_err(|error| error.to_string())?;
        let mut command = Command::new("ssh");
        command.args(SSH_OPTIONS).args(["--", host, &bridge]);
        let ssh = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut ssh = ssh.map_err(|error| format!("cannot run ssh: {error}\nfix: install OpenSSH's client"))?;
        let (stdout, mut stderr) = ssh.stdout.take().zip(ssh.stderr.take()).expect("both are piped");
        let ((answer, answers), (say, message)) = (sync_channel(1), sync_channel(1));
        std::thread::spawn(move || {
            let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
            while (&mut stdout).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
                // Any other line comes from the login shell's start-up files.
                if serde_json::from_slice(&std::mem::take(&mut line)).is_ok_and(|parsed| answer.send(parsed).is_err()) {
                    return;
                }
            }
        });
        std::thread::spawn(move || {
            let mut text = Vec::new();
            let _ = (&mut stderr).take(1 << 20).read_to_end(&mut text);
            let _ = say.send(text.split_off(text.len().saturating_sub(MAX_MESSAGE_BYTES)));
        });
        Ok(Self { ssh, arguments: format!("{host} {bridge}"), answers, message, said: Vec::new() })
    }

    pub(super) fn call(&mut self, request: &ControlRequest) -> Result<Value, String> {
        let line = serde_json::to_string(request).map_err(|error| error.to_string())? + "\n";
        // A session that has ended shows below, with its reason.
        let _ = self.ssh.stdin.as_ref().map(|mut stdin| stdin.write_all(line.as_bytes()));
        match self.answers.recv_timeout(LOGIN_TIMEOUT + ANSWER_TIMEOUT) {
            Ok(answer) => answer.map_err(|error| printable_lines(&error)),
            Err(RecvTimeoutError::Timeout) => Err("no answer over ssh".into()),
            Err(RecvTimeoutError::Disconnected) => {
                self.said.extend(self.message.recv_timeout(MESSAGE_TIMEOUT).unwrap_or_default());
                Err(format!(
                    "no answer over ssh: {}\nfix: check that `ssh {} --help` works",
                    printable_lines(String::from_utf8_lossy(&self.said).trim()),
                    self.arguments
                ))
            }
        }
    }
}

impl Drop for SshSession {
    fn drop(&mut self) {
        let _ = self.ssh.kill();
        let _ = self.ssh.wait();
    }
}

fn printable_lines(text: &str) -> String {
    text.lines().map(|line| printable(line, MAX_MESSAGE_BYTES)).collect::<Vec<_>>().join("\n")
}

/// The far end. It passes lines unread, since the command and the process may be other versions than this one.
pub(super) fn bridge(socket: &Path) -> io::Result<()> {
    for request in io::stdin().lines() {
        let answer = control::exchange(socket, &request?).unwrap_or_else(|error| json!({ "Err": error }).to_string());
        // The first line break ends whatever the login shell has printed.
        writeln!(io::stdout(), "\n{}", answer.trim_end())?;
    }
    Ok(())
}
