use std::future::poll_fn;
use std::task::Waker;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::*;
use crate::tls::tests::forge::Draft;
use crate::tls::{KeyPair, MinVersion, client_config, server_config};

async fn tls_pair(socket_bytes: usize) -> (server::TlsStream<DuplexStream>, client::TlsStream<DuplexStream>) {
    let issued = Draft::server(&["localhost"]).self_signed();
    let key_pair = KeyPair::parse(issued.pem().as_bytes(), issued.key_pem().as_bytes()).unwrap();
    let (near, far) = duplex(socket_bytes);
    let (accepted, connected) = tokio::join!(
        TlsAcceptor::from(server_config(&key_pair, None, MinVersion::Tls13)).accept(near),
        TlsConnector::from(client_config(None, None, &[])).connect("localhost".try_into().unwrap(), far),
    );
    (accepted.unwrap(), connected.unwrap())
}

#[tokio::test]
async fn every_byte_arrives_in_order_however_it_is_written() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut near, mut far) = tls_pair([2000, 70_000, 1 << 20][random.usize(..3)]).await;
        near.get_mut().1.set_buffer_limit(Some([100, RECORD + 1, BLOCK][random.usize(..3)]));
        let mut sent = vec![0; random.usize(..600_000)];
        random.fill(&mut sent);
        let mut writer = BatchedWriter::new(near);
        let write = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let largest = [20, RECORD + 20, 3 * BLOCK][random.usize(..3)];
                let frame = &rest[..random.usize(1..largest).min(rest.len())];
                let (head, payload) = frame.split_at(random.usize(..=frame.len().min(9)));
                let taken = writer.write_vectored(&[IoSlice::new(head), IoSlice::new(payload)]).await.unwrap();
                assert_ne!(taken, 0, "seed {seed}");
                rest = &rest[taken..];
                if random.u8(..8) == 0 {
                    // A turn ends whether or not the socket takes everything.
                    let _ = poll_fn(|cx| Poll::Ready(writer.poll_send(cx))).await;
                }
            }
            writer.shutdown().await.unwrap();
        };
        let mut heard = Vec::new();
        tokio::join!(write, far.read_to_end(&mut heard)).1.unwrap();
        assert!(heard == sent, "seed {seed}: {} bytes of {}", heard.len(), sent.len());
    }
}

#[tokio::test]
async fn a_peer_that_does_not_read_stops_the_writer_within_a_block() {
    let (mut near, _far) = tls_pair(2000).await;
    near.get_mut().1.set_buffer_limit(None);
    let (mut writer, mut taken) = (BatchedWriter::new(near), 0);
    let cx = &mut Context::from_waker(Waker::noop());
    while let Poll::Ready(count) = Pin::new(&mut writer).poll_write(cx, &[0; 5000]) {
        taken += count.unwrap();
        assert!(taken <= BLOCK);
    }
}

#[tokio::test]
async fn a_long_read_lets_other_tasks_run_and_goes_on() {
    let (near, mut far) = tls_pair(1 << 20).await;
    far.write_all(&vec![7; 4 * READ_PER_TURN]).await.unwrap();
    far.shutdown().await.unwrap();
    let (mut reader, mut turns) = (BatchedWriter::new(near), Vec::new());
    poll_fn(|cx| {
        turns.push(0);
        loop {
            let mut bytes = [0; 4096];
            let mut out = ReadBuf::new(&mut bytes);
            ready!(Pin::new(&mut reader).poll_read(cx, &mut out)).unwrap();
            match out.filled().len() {
                0 => return Poll::Ready(()),
                count => *turns.last_mut().unwrap() += count,
            }
        }
    })
    .await;
    assert_eq!(turns.iter().sum::<usize>(), 4 * READ_PER_TURN);
    assert!(turns.iter().all(|read| *read < READ_PER_TURN + 4096), "{turns:?}");
}
