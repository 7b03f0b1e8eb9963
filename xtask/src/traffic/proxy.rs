//! A TCP and UDP proxy that stands in for STACKIT's. It obeys the health checks, and never retries.
//!
//! As in Envoy, a new target gets traffic once it has passed a check, and with no healthy target
//! every one is tried.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sandbox::{HealthCheck, Listener, lock};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::pod::PROXY_V2;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Task = AbortOnDropHandle<Result<()>>;

fn spawn(work: impl Future<Output = Result<()>> + Send + 'static) -> Task {
    AbortOnDropHandle::new(tokio::spawn(work))
}

/// By address, and whether it is UDP.
#[derive(Default)]
pub struct Proxy(HashMap<(SocketAddr, bool), Port>);

type Port = (Arc<Mutex<Pool>>, Task);

impl Proxy {
    pub fn apply(&mut self, listeners: &[Listener]) -> Result<()> {
        let mut old = std::mem::take(&mut self.0);
        for listener in listeners {
            let key = (listener.address, listener.is_udp);
            let (pool, task) = old.remove(&key).map_or_else(|| listen(listener), Ok)?;
            lock(&pool).update(listener);
            self.0.insert(key, (pool, task));
        }
        Ok(())
    }

    pub fn restart_checks(&self) {
        for mut pool in self.0.values().map(|(pool, _)| lock(pool)) {
            let listener = pool.listener.clone();
            pool.health.clear();
            pool.update(&listener);
        }
    }
}

fn listen(listener: &Listener) -> Result<(Arc<Mutex<Pool>>, Task)> {
    let pool = Pool { listener: listener.clone(), health: HashMap::new(), picks: 0 };
    let pool = Arc::new(Mutex::new(pool));
    let task = if listener.is_udp {
        let socket = std::net::UdpSocket::bind(listener.address)?;
        socket.set_nonblocking(true)?;
        spawn(serve_udp(Arc::new(socket.try_into()?), pool.clone()))
    } else {
        let socket = std::net::TcpListener::bind(listener.address)?;
        socket.set_nonblocking(true)?;
        spawn(serve_tcp(socket.try_into()?, pool.clone()))
    };
    Ok((pool, task))
}

struct Pool {
    listener: Listener,
    health: HashMap<SocketAddr, (Arc<AtomicBool>, Task)>,
    picks: u64,
}

impl Pool {
    fn update(&mut self, listener: &Listener) {
        let is_same_check = self.listener.check == listener.check;
        self.health.retain(|target, _| is_same_check && listener.targets.contains(target));
        self.listener = listener.clone();
        let Some(check) = &listener.check else { return };
        for &target in &listener.targets {
            self.health.entry(target).or_insert_with(|| {
                let is_healthy = Arc::<AtomicBool>::default();
                (is_healthy.clone(), spawn(watch(target, check.clone(), is_healthy)))
            });
        }
    }

    fn usable(&self) -> Vec<SocketAddr> {
        let mut healthy = self.listener.targets.clone();
        healthy.retain(|it| self.health.get(it).is_none_or(|(up, _)| up.load(Ordering::Relaxed)));
        if healthy.is_empty() { self.listener.targets.clone() } else { healthy }
    }

    fn pick(&mut self, client: IpAddr) -> Option<SocketAddr> {
        self.picks += 1;
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(client);
        let (choice, usable) =
            (if self.listener.is_sticky { hash } else { self.picks }, self.usable());
        usable.get((choice as usize).checked_rem(usable.len())?).copied()
    }
}

async fn watch(target: SocketAddr, check: HealthCheck, is_healthy: Arc<AtomicBool>) -> Result<()> {
    let (mut passes, mut failures) = (check.rise, 0);
    loop {
        let has_passed = test(target, &check).await.is_ok();
        (passes, failures) = if has_passed { (passes + 1, 0) } else { (0, failures + 1) };
        if passes >= check.rise || failures >= check.fall {
            is_healthy.store(has_passed, Ordering::Relaxed);
        }
        sleep(check.interval).await;
    }
}

/// One health check of a target.
pub async fn test(target: SocketAddr, check: &HealthCheck) -> Result<()> {
    let exchange = async {
        let port = check.port.unwrap_or(target.port());
        let mut stream = TcpStream::connect((target.ip(), port)).await?;
        let Some(path) = &check.path else { return Ok(()) };
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut response = String::new();
        stream.read_to_string(&mut response).await?;
        ensure!(response.split(' ').nth(1) == Some("200"), "{response}");
        Ok(())
    };
    timeout(check.timeout, exchange).await?
}

async fn serve_tcp(socket: TcpListener, pool: Arc<Mutex<Pool>>) -> Result<()> {
    loop {
        let (mut client, peer) = socket.accept().await?;
        let pool = pool.clone();
        tokio::spawn(async move {
            let target = lock(&pool).pick(peer.ip()).context("the pool is empty")?;
            let mut upstream = timeout(CONNECT_TIMEOUT, TcpStream::connect(target)).await??;
            if lock(&pool).listener.sends_proxy_header {
                upstream.write_all(&proxy_header(peer, client.local_addr()?)?).await?;
            }
            anyhow::Ok(copy_bidirectional(&mut client, &mut upstream).await?)
        });
    }
}

fn proxy_header(client: SocketAddr, listener: SocketAddr) -> Result<Vec<u8>> {
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (client, listener) else { bail!("not IPv4") };
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
    Ok([PROXY_V2, &from.ip().octets(), &to.ip().octets(), &ports].concat())
}

/// A flow keeps its target for as long as that is usable.
async fn serve_udp(socket: Arc<UdpSocket>, pool: Arc<Mutex<Pool>>) -> Result<()> {
    let mut flows: HashMap<SocketAddr, (SocketAddr, Arc<UdpSocket>, Task)> = HashMap::new();
    let mut packet = [0; 1500];
    loop {
        let (length, client) = socket.recv_from(&mut packet).await?;
        let usable = lock(&pool).usable();
        flows.retain(|_, (target, ..)| usable.contains(target));
        if let Entry::Vacant(flow) = flows.entry(client) {
            let Some(target) = lock(&pool).pick(client.ip()) else { continue };
            let upstream = Arc::new(UdpSocket::bind("0.0.0.0:0").await?);
            let replies = spawn(pass_back(upstream.clone(), socket.clone(), client));
            flow.insert((target, upstream, replies));
        }
        let (target, upstream, _) = &flows[&client];
        upstream.send_to(&packet[..length], target).await.ok();
    }
}

async fn pass_back(from: Arc<UdpSocket>, to: Arc<UdpSocket>, client: SocketAddr) -> Result<()> {
    let mut packet = [0; 1500];
    loop {
        let (length, _) = from.recv_from(&mut packet).await?;
        to.send_to(&packet[..length], client).await?;
    }
}
