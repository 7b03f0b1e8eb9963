//! A TCP relay that can lose its connections without a word, as a virtual IP does in a failover.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use tokio::io::{copy, copy_bidirectional, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// A running relay. Dropping it closes the port and every connection.
#[derive(Debug)]
pub struct Relay {
    address: SocketAddr,
    failovers: watch::Sender<()>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Relays to a server on loopback.
    pub async fn start(target: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, failovers) = (listener.local_addr()?, watch::Sender::new(()));
        let task = tokio::spawn(accept(listener, target, failovers.clone()));
        Ok(Self { address, failovers, _task: AbortOnDropHandle::new(task) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// From now on the open connections take what is sent and return nothing. New ones work.
    pub fn swallow_connections(&self) {
        self.failovers.send_replace(());
    }
}

async fn accept(listener: TcpListener, target: SocketAddr, failovers: watch::Sender<()>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut client, _)) = listener.accept().await else { continue };
        while connections.try_join_next().is_some() {}
        let mut failover = failovers.subscribe();
        connections.spawn(async move {
            let mut server = TcpStream::connect(target).await?;
            tokio::select! {
                biased;
                _ = failover.changed() => copy(&mut client, &mut sink()).await.map(drop),
                ended = copy_bidirectional(&mut client, &mut server) => ended.map(drop),
            }
        });
    }
}
