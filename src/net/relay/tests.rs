use std::future::poll_fn;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::TcpListener;

use super::*;

impl RelayStream for DuplexStream {}

/// Lets the backend's bytes on only in units of this length, as an exec's frames go.
struct Units(usize);

impl Inspector for Units {
    fn client_sent(&mut self, buffer: &mut Buffer, _: usize) -> usize {
        buffer.len()
    }

    fn backend_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        buffer.len() - (buffer.len() - from) % self.0
    }
}

const TIMEOUTS: RelayTimeouts = RelayTimeouts { idle: None, half_closed: Duration::from_secs(120) };

async fn relay(
    client: impl RelayStream,
    backend: impl RelayStream,
    early: [&[u8]; 2],
    unit: usize,
    timeouts: RelayTimeouts,
) -> RelayEnd {
    let [up, down] = early.map(|bytes| {
        let mut buffer = Buffer::default();
        buffer.extend(bytes);
        buffer
    });
    let mut relay = Relay::new((client, up), (backend, down), Units(unit), timeouts);
    poll_fn(|cx| relay.poll(cx)).await
}

/// Sends in random pieces and half-closes, while it reads to the end.
async fn talk(stream: impl RelayStream, mut bytes: &[u8], seed: u64) -> Vec<u8> {
    let ((mut reader, mut writer), mut heard) = (tokio::io::split(stream), Vec::new());
    let send = async {
        let mut random = fastrand::Rng::with_seed(seed);
        while !bytes.is_empty() {
            let largest = [10, 3000, 400_000][random.usize(..3)];
            writer.write_all(bytes.split_off(..random.usize(1..largest).min(bytes.len())).unwrap()).await.unwrap();
            tokio::task::yield_now().await;
        }
        writer.shutdown().await.unwrap();
    };
    tokio::join!(send, reader.read_to_end(&mut heard)).1.unwrap();
    heard
}

async fn check(
    seed: u64,
    (client, near): (impl RelayStream, impl RelayStream),
    (far, backend): (impl RelayStream, impl RelayStream),
    unit: usize,
) {
    let mut random = fastrand::Rng::with_seed(seed);
    let [(up, early_up), (down, early_down)] = [(); 2].map(|()| {
        let mut bytes = vec![0; [0, 100, 1_500_000][random.usize(..3)]];
        random.fill(&mut bytes);
        let early = random.usize(..=bytes.len().min(5000));
        (bytes, early)
    });
    let (end, client_heard, backend_heard) = tokio::join!(
        relay(near, far, [&up[..early_up], &down[..early_down]], unit, TIMEOUTS),
        talk(client, &up[early_up..], seed),
        talk(backend, &down[early_down..], !seed),
    );
    assert!(end == RelayEnd::Closed && client_heard == down && backend_heard == up, "seed {seed}");
}

async fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(), listener.accept().await.unwrap().0)
}

#[tokio::test(start_paused = true)]
async fn every_byte_passes_once_and_in_order_whatever_the_pieces() {
    for seed in 0..60 {
        let window = [700, 9000, 300_000][seed as usize % 3];
        check(seed, duplex(window), duplex(window), [1, 1000, 200_000][seed as usize / 3 % 3]).await;
    }
}

#[tokio::test]
async fn the_same_holds_between_sockets_where_bulk_is_spliced() {
    for seed in 0..40 {
        check(seed, sockets().await, sockets().await, 1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_client_that_still_writes_gets_all_that_a_closed_backend_sent() {
    let ((mut client, near), (far, mut backend)) = (duplex(1000), duplex(1 << 20));
    backend.write_all(&[7; 500_000]).await.unwrap();
    drop(backend);
    let read_slowly = async move {
        let mut total = 0;
        loop {
            client.write_all(&[1; 5000]).await.unwrap();
            tokio::time::sleep(Duration::from_secs(1)).await;
            match client.read(&mut [0; 1000]).await.unwrap() {
                0 => return total,
                count => total += count,
            }
        }
    };
    assert_eq!(
        tokio::join!(relay(near, far, [b"", b""], 1, TIMEOUTS), read_slowly),
        (RelayEnd::BackendFailed, 500_000)
    );
}

#[tokio::test(start_paused = true)]
async fn a_quiet_pair_stays_open_and_a_half_closed_one_is_reaped() {
    let ((mut client, near), (far, _backend)) = (duplex(1000), duplex(1000));
    let (started, week) = (Instant::now(), Duration::from_secs(7 * 24 * 3600));
    let half_close = async {
        tokio::time::sleep(week).await;
        client.shutdown().await.unwrap();
    };
    assert_eq!(tokio::join!(relay(near, far, [b"", b""], 1, TIMEOUTS), half_close).0, RelayEnd::Idle);
    assert_eq!(started.elapsed(), week + TIMEOUTS.half_closed);
}
