//! Clients outside the cluster. Each TCP request is a new connection, and is never repeated.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};
use tokio_util::sync::CancellationToken;

use super::pod::REQUEST;

const EVERY: Duration = Duration::from_millis(50);
const LOST_AFTER: Duration = Duration::from_secs(2);
/// A first packet that was dropped is sent again after a second.
const LATE_AFTER: Duration = Duration::from_millis(900);
/// Enough requests to reach every member more than once.
const SAMPLE: usize = 12;
const HELD: usize = 4;

/// A Node remembers a connection that came before kube-proxy's rules, and for two minutes it also
/// sends the next one from that port past them. So no client uses a port again so soon.
fn unused_port() -> u16 {
    static CONNECTIONS: AtomicU16 = AtomicU16::new(0);
    16_384 + CONNECTIONS.fetch_add(1, Ordering::Relaxed) % 16_384
}

#[derive(Clone)]
pub struct Client {
    pub source: IpAddr,
    pub target: SocketAddr,
    /// A UDP client sends everything from this one port.
    flow: Option<Arc<Mutex<UdpSocket>>>,
}

pub struct Response {
    pub pod: String,
    /// The client's address as the pod saw it.
    pub client: String,
}

impl Client {
    pub fn new(source: IpAddr, target: SocketAddr) -> Self {
        Self { source, target, flow: None }
    }

    pub async fn over_udp(self) -> Result<Self> {
        let socket = UdpSocket::bind((self.source, 0)).await?;
        Ok(Self { flow: Some(Arc::new(socket.into())), ..self })
    }

    pub async fn request(&self) -> Result<Response> {
        self.request_after(Duration::ZERO).await
    }

    /// Opens a few connections now, and counts those that do not serve a request after `pause`.
    pub async fn hold_connections(self, pause: Duration) -> Tally {
        let responses = join_all((0..HELD).map(|_| self.request_after(pause))).await;
        Tally { sent: HELD, lost: responses.iter().filter(|it| it.is_err()).count(), late: 0 }
    }

    async fn request_after(&self, pause: Duration) -> Result<Response> {
        let mut response = Vec::with_capacity(64);
        let exchange = async {
            if let Some(flow) = &self.flow {
                let socket = flow.lock().await;
                socket.send_to(REQUEST, self.target).await?;
                // Only one request is out at a time, so a lost one must not hold up the next.
                return timeout(EVERY * 10, socket.recv_buf(&mut response)).await?;
            }
            let socket = TcpSocket::new_v4()?;
            socket.bind((self.source, unused_port()).into())?;
            let mut stream = socket.connect(self.target).await?;
            tokio::time::sleep(pause).await;
            stream.write_all(REQUEST).await?;
            stream.read_to_end(&mut response).await
        };
        timeout(pause + LOST_AFTER, exchange).await.context("no response")??;
        let (pod, client) = str::from_utf8(&response)?.split_once(' ').context("no response")?;
        Ok(Response { pod: pod.to_owned(), client: client.to_owned() })
    }

    /// The pods that a few requests reach. It fails if any is lost.
    pub async fn pods(&self) -> Result<BTreeSet<String>> {
        let responses = try_join_all((0..SAMPLE).map(|_| self.request())).await?;
        Ok(responses.into_iter().map(|response| response.pod).collect())
    }

    /// Fails if any of a few requests gets a response.
    pub async fn is_refused(&self) -> Result<()> {
        let responses = join_all((0..SAMPLE).map(|_| self.request())).await;
        ensure!(responses.iter().all(Result::is_err), "{} is served", self.source);
        Ok(())
    }

    /// Sends 20 requests a second from a second before `work` until it ends.
    pub async fn count(&self, work: impl Future<Output = Result<()>>) -> Result<Tally> {
        let stop = CancellationToken::new();
        let (sending, stop) = (tokio::spawn(self.clone().send(stop.clone())), stop.drop_guard());
        tokio::time::sleep(Duration::from_secs(1)).await;
        work.await?;
        drop(stop);
        Ok(sending.await?)
    }

    async fn send(self, stop: CancellationToken) -> Tally {
        let (mut ticks, mut requests) = (interval(EVERY), JoinSet::new());
        while stop.run_until_cancelled(ticks.tick()).await.is_some() {
            let (client, start) = (self.clone(), Instant::now());
            requests.spawn(async move { client.request().await.ok().map(|_| start.elapsed()) });
        }
        let times = requests.join_all().await;
        Tally {
            sent: times.len(),
            lost: times.iter().filter(|time| time.is_none()).count(),
            late: times.iter().flatten().filter(|time| **time > LATE_AFTER).count(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Tally {
    pub sent: usize,
    pub lost: usize,
    pub late: usize,
}

impl Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.lost, self.sent)?;
        if self.late > 0 { write!(f, ", {} late", self.late) } else { Ok(()) }
    }
}
