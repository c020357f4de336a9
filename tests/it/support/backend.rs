//! Mock apiservers: their sockets and their life. What they answer is in `mock_api`.
//!
//! Each runs on a thread of its own, so that it can be killed or frozen as a process can.

use super::{Behaviour, Held, Http, Peer, Seen, Store, Wire, h2_frame, mock_api, soon, tls};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use socket2::{Domain, Socket, Type};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_rustls::{TlsAcceptor, TlsStream};

/// Mock apiservers round one store. Index it to get one of them.
pub struct Cluster {
    backends: Vec<Backend>,
    pub store: Arc<Store>,
    desk: Desk,
    held: tokio::sync::Mutex<mpsc::UnboundedReceiver<Held>>,
    raw: tokio::sync::Mutex<mpsc::UnboundedReceiver<(Seen, Wire)>>,
}

/// Where mocks leave the requests that the test answers itself.
#[derive(Clone)]
pub struct Desk {
    pub held: mpsc::UnboundedSender<Held>,
    raw: mpsc::UnboundedSender<(Seen, Wire)>,
}

impl Cluster {
    pub fn new(size: usize) -> Cluster {
        super::allow_many_descriptors();
        let ((held_sender, held), (raw_sender, raw)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let desk = Desk { held: held_sender, raw: raw_sender };
        let mut cluster =
            Cluster { backends: Vec::new(), store: Arc::default(), desk, held: held.into(), raw: raw.into() };
        for _ in 0..size {
            cluster.add("127.0.0.1:0");
        }
        cluster
    }

    pub fn add(&mut self, address: &str) -> &Backend {
        let port = Port::reserve(address);
        let mock = Arc::new(Mock {
            index: self.backends.len(),
            store: self.store.clone(),
            desk: self.desk.clone(),
            behaviour: Mutex::default(),
            record: Mutex::default(),
            history_start: AtomicU64::new(0),
            connections: Arc::default(),
            watches: Arc::default(),
            end_watches: Notify::new(),
        });
        self.backends.push(Backend { address: port.address, port, mock, process: Mutex::new(None) });
        let backend = self.backends.last().unwrap();
        backend.start();
        backend
    }

    /// The next request that came with `x-hold`.
    pub async fn held(&self) -> Held {
        soon("a held request at a backend", async { self.held.lock().await.recv().await.unwrap() }).await
    }

    /// The next HTTP/1.1 request that came with `x-raw`, and its connection, just past the headers.
    pub async fn raw(&self) -> (Seen, Wire) {
        soon("a raw request at a backend", async { self.raw.lock().await.recv().await.unwrap() }).await
    }

    /// The requests at any backend whose target holds `part`, oldest first.
    pub fn seen(&self, part: &str) -> Vec<Seen> {
        let mut seen: Vec<Seen> = self.iter().flat_map(|backend| backend.seen(part)).collect();
        seen.sort_by_key(|seen| seen.at);
        seen
    }

    #[track_caller]
    pub fn last(&self, part: &str) -> Seen {
        self.seen(part).pop().unwrap_or_else(|| panic!("no backend saw a request for {part}"))
    }

    pub fn watches(&self) -> Vec<usize> {
        self.iter().map(Backend::watches).collect()
    }
}

impl std::ops::Deref for Cluster {
    type Target = [Backend];

    fn deref(&self) -> &[Backend] {
        &self.backends
    }
}

/// A port that refuses connections until something listens on it, and that no other test is given meanwhile.
pub struct Port {
    pub address: SocketAddr,
    _placeholder: Socket,
}

impl Port {
    pub fn reserve(address: &str) -> Port {
        let socket = bind(address.parse().unwrap());
        Port { address: socket.local_addr().unwrap().as_socket().unwrap(), _placeholder: socket }
    }

    pub fn listen(&self) -> std::net::TcpListener {
        let socket = bind(self.address);
        socket.listen(4096).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.into()
    }
}

fn bind(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

pub struct Backend {
    pub address: SocketAddr,
    port: Port,
    mock: Arc<Mock>,
    process: Mutex<Option<Process>>,
}

/// What a backend's thread shares with the test. It outlives a restart.
pub struct Mock {
    pub index: usize,
    pub store: Arc<Store>,
    pub desk: Desk,
    pub behaviour: Mutex<Behaviour>,
    pub record: Mutex<Record>,
    /// The store's revision when the backend started: it cannot serve a watch from before that.
    pub history_start: AtomicU64,
    pub connections: Arc<AtomicUsize>,
    pub watches: Arc<AtomicUsize>,
    pub end_watches: Notify,
}

#[derive(Default)]
pub struct Record {
    pub requests: Vec<Seen>,
    pub accepted: usize,
    pub failed_handshakes: usize,
}

struct Process {
    thread: JoinHandle<()>,
    runtime: tokio::runtime::Handle,
    listener: socket2::Socket,
    closing: watch::Sender<bool>,
    frozen: Arc<AtomicBool>,
    kill: oneshot::Sender<()>,
}

impl Backend {
    /// Settings of TLS and HTTP/2 hold for connections made from now on; the rest at once.
    pub fn behave(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.mock.behaviour.lock().unwrap());
    }

    /// Starts again on the same port, ready, and with no history.
    pub fn start(&self) {
        self.kill();
        self.serve_on(self.port.listen());
    }

    /// After a kill: the port takes connections, and nothing answers them.
    pub fn open_port(&self) -> std::net::TcpListener {
        self.port.listen()
    }

    /// Restarts with no moment in which the port refuses a connection.
    pub fn restart_at_once(&self) {
        let process = self.process.lock().unwrap().take().expect("the backend is not running");
        let _ = process.kill.send(());
        process.thread.join().unwrap();
        self.serve_on(process.listener.into());
    }

    fn serve_on(&self, socket: std::net::TcpListener) {
        self.behave(|behaviour| behaviour.readyz = mock_api::Readyz::Ok);
        self.mock.history_start.store(self.mock.store.revision(), SeqCst);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (mock, handle) = (self.mock.clone(), runtime.handle().clone());
        let listener = socket.try_clone().unwrap().into();
        let ((closing, closed), (kill, killed)) = (watch::channel(false), oneshot::channel());
        let thread = std::thread::spawn(move || {
            runtime.spawn(accept(socket, mock, closed));
            let _ = runtime.block_on(killed);
        });
        let process = Process { thread, runtime: handle, listener, closing, frozen: Arc::default(), kill };
        *self.process.lock().unwrap() = Some(process);
    }

    /// SIGKILL: the port and every connection close without a word.
    pub fn kill(&self) {
        let Some(process) = self.process.lock().unwrap().take() else { return };
        let _ = process.listener.shutdown(std::net::Shutdown::Both);
        let _ = process.kill.send(());
        process.frozen.store(false, SeqCst);
        process.thread.join().unwrap();
    }

    /// SIGSTOP: the kernel still takes connections and bytes, and nothing answers.
    pub fn freeze(&self) {
        let (stopped, has_stopped) = std::sync::mpsc::channel();
        self.with_process(|process| {
            let frozen = process.frozen.clone();
            frozen.store(true, SeqCst);
            process.runtime.spawn(async move {
                stopped.send(()).unwrap();
                while frozen.load(SeqCst) {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                }
            });
        });
        has_stopped.recv().unwrap();
    }

    pub fn thaw(&self) {
        self.with_process(|process| process.frozen.store(false, SeqCst));
    }

    /// Shuts down as under kubeadm: the port closes, connections get GOAWAY, and open streams go on.
    pub fn close_port(&self) {
        self.with_process(|process| {
            let _ = process.listener.shutdown(std::net::Shutdown::Both);
            process.closing.send_replace(true);
        });
    }

    /// Ends each open watch cleanly.
    pub fn end_watches(&self) {
        self.mock.end_watches.notify_waiters();
    }

    /// The requests whose target holds `part`, oldest first.
    pub fn seen(&self, part: &str) -> Vec<Seen> {
        self.record().requests.iter().filter(|seen| seen.target.contains(part)).cloned().collect()
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.mock.record.lock().unwrap()
    }

    /// Open now.
    pub fn connections(&self) -> usize {
        self.mock.connections.load(SeqCst)
    }

    /// Open now.
    pub fn watches(&self) -> usize {
        self.mock.watches.load(SeqCst)
    }

    fn with_process(&self, act: impl FnOnce(&Process)) {
        act(self.process.lock().unwrap().as_ref().expect("the backend is not running"));
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.kill();
    }
}

/// One of a count, until dropped.
pub struct Counted(Arc<AtomicUsize>);

impl Counted {
    pub fn new(count: &Arc<AtomicUsize>) -> Counted {
        count.fetch_add(1, SeqCst);
        Counted(count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

async fn accept(socket: std::net::TcpListener, mock: Arc<Mock>, closed: watch::Receiver<bool>) {
    let listener = TcpListener::from_std(socket).unwrap();
    while let Ok((tcp, _)) = listener.accept().await {
        let mut hang_up = HangUp(socket2::SockRef::from(&tcp).try_clone().ok());
        let serving = serve(tcp, mock.clone(), closed.clone());
        tokio::spawn(async move {
            serving.await;
            hang_up.disarm();
        });
    }
}

/// For a kill. A child that another test is spawning holds copies of our sockets, so a close alone may send nothing.
struct HangUp(Option<Socket>);

impl HangUp {
    fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.iter().for_each(|socket| drop(socket.shutdown(std::net::Shutdown::Both)));
    }
}

async fn serve(tcp: TcpStream, mock: Arc<Mock>, mut closed: watch::Receiver<bool>) {
    let _open = Counted::new(&mock.connections);
    let _ = tcp.set_nodelay(true);
    let behaviour = mock.behaviour.lock().unwrap().clone();
    let alpn: &[&str] = if behaviour.http == Http::H2 { &["h2", "http/1.1"] } else { &["http/1.1"] };
    let acceptor = TlsAcceptor::from(Arc::new(tls::server(&behaviour.cert, behaviour.tls_versions, alpn)));
    if !behaviour.handshake_delay.is_zero() {
        tokio::time::sleep(behaviour.handshake_delay).await;
    }
    let handshake = acceptor.accept(tcp).await;
    let connection = {
        let mut record = mock.record.lock().unwrap();
        record.accepted += 1;
        record.failed_handshakes += usize::from(handshake.is_err());
        record.accepted
    };
    let Ok(stream) = handshake else { return };

    let session = stream.get_ref().1;
    let h2 = session.alpn_protocol() == Some(b"h2");
    let (taken_over, mut take_over) = mpsc::unbounded_channel();
    let peer = Arc::new(Peer {
        connection,
        certificate: session.peer_certificates().map(|chain| chain[0].clone()),
        sni: session.server_name().map(String::from),
        go_away: Notify::new(),
        taken_over,
    });
    let service = hyper::service::service_fn(|request| Box::pin(mock_api::answer(mock.clone(), peer.clone(), request)));
    let mut wind_down = pin!(async {
        tokio::select! {
            Ok(_) = closed.wait_for(|closed| *closed) => {}
            () = peer.go_away.notified() => {}
        }
    });
    let io = TokioIo::new(TlsStream::from(stream));

    if h2 && behaviour.goaway_before_first_stream {
        return go_away_at_first_stream(Wire::new(io.into_inner()), &mock).await;
    }
    if h2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_concurrent_streams(behaviour.stream_limit).max_header_list_size(2 << 20);
        builder.initial_stream_window_size(256 << 10).initial_connection_window_size(32 << 20);
        builder.max_pending_accept_reset_streams(100_000).max_send_buf_size(16 << 10);
        let mut serving = pin!(builder.serve_connection(io, service));
        tokio::select! {
            _ = &mut serving => return,
            () = &mut wind_down => serving.as_mut().graceful_shutdown(),
        }
        let _ = serving.await;
        return;
    }
    let mut serving = http1::Builder::new().max_headers(2000).max_buf_size(4 << 20).serve_connection(io, service);
    let seen = tokio::select! {
        biased;
        Some(seen) = take_over.recv() => seen,
        _ = &mut serving => match take_over.try_recv() {
            Ok(seen) => seen,
            Err(_) => return,
        },
        () = &mut wind_down => {
            std::pin::Pin::new(&mut serving).graceful_shutdown();
            let _ = serving.await;
            return;
        }
    };
    let parts = serving.into_parts();
    let wire = Wire { io: Box::new(parts.io.into_inner()), buffer: parts.read_buf.to_vec() };
    if seen.headers.contains_key("x-raw") {
        let _ = mock.desk.raw.send((seen, wire));
    } else {
        let _ = mock_api::echo_tunnel(&seen, wire).await;
    }
}

/// Speaks just enough HTTP/2 to tell the client that its first stream was never looked at.
async fn go_away_at_first_stream(mut wire: Wire, mock: &Mock) {
    const HEADERS: u8 = 1;
    const SETTINGS: u8 = 4;
    const PING: u8 = 6;
    const GOAWAY: u8 = 7;
    wire.send(h2_frame(SETTINGS, 0, 0, &[])).await;
    wire.exactly(24).await;
    loop {
        match wire.h2_frame().await {
            (SETTINGS, 0, _) => wire.send(h2_frame(SETTINGS, 1, 0, &[])).await,
            (PING, 0, payload) => wire.send(h2_frame(PING, 1, 0, &payload)).await,
            (HEADERS, ..) => break,
            _ => {}
        }
    }
    mock.behaviour.lock().unwrap().goaway_before_first_stream = false;
    wire.send(h2_frame(GOAWAY, 0, 0, &[0; 8])).await;
    wire.rest().await;
}
