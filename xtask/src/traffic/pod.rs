//! A pod: an address on its Node, and a server that tells each client who and what it reached.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use sandbox::Process;
use sandbox::objects::{Endpoint, POD_PORT};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::Instant;

use super::network::{Node, ip};

pub const REQUEST: &[u8] = b"ping\n";
/// How a header of the PROXY protocol's second version begins, for TCP over IPv4.
pub const PROXY_V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\x00\x0c";

pub struct Pod {
    pub endpoint: Endpoint,
    /// When it exits, once it terminates.
    pub exits_at: Option<Instant>,
    _server: Process,
}

impl Pod {
    pub async fn start(node: &Node, number: u8, logs: &Path) -> Result<Self> {
        let address = node.pod_address(number).to_string();
        ip(&format!("-n {} address add {address} dev lo", node.name()))?;
        let mut command = node.command(std::env::current_exe()?);
        command.args(["pod", &address]);
        let server = Process::spawn(&mut command, &logs.join(&address))?;
        server.logged("listening").await?;
        let endpoint = Endpoint { address, node: node.name().to_owned(), is_terminating: false };
        Ok(Self { endpoint, exits_at: None, _server: server })
    }
}

/// Responds with its own address and the client's.
pub async fn serve(address: IpAddr) -> Result<()> {
    let tcp = TcpListener::bind((address, POD_PORT)).await?;
    let (udp, mut packet) = (UdpSocket::bind((address, POD_PORT)).await?, [0; 64]);
    println!("listening");
    loop {
        tokio::select! {
            accepted = tcp.accept() => drop(tokio::spawn(respond(accepted?.0))),
            received = udp.recv_from(&mut packet) => {
                let peer = received?.1;
                udp.send_to(format!("{address} {}", peer.ip()).as_bytes(), peer).await?;
            }
        }
    }
}

async fn respond(mut stream: TcpStream) -> Result<()> {
    let mut request = Vec::new();
    let is_http = |request: &[u8]| request.starts_with(b"GET ") && request.ends_with(b"\r\n\r\n");
    while !request.ends_with(REQUEST) && !is_http(&request) {
        ensure!(stream.read_buf(&mut request).await? > 0, "the client has gone");
    }
    let client = proxied_client(&request).unwrap_or(stream.peer_addr()?.ip());
    let head = if is_http(&request) { "HTTP/1.0 200 OK\r\n\r\n" } else { "" };
    Ok(stream.write_all(format!("{head}{} {client}", stream.local_addr()?.ip()).as_bytes()).await?)
}

fn proxied_client(request: &[u8]) -> Option<IpAddr> {
    match request.strip_prefix(PROXY_V2) {
        Some(addresses) => addresses.first_chunk::<4>().map(|octets| IpAddr::from(*octets)),
        None => str::from_utf8(request.strip_prefix(b"PROXY TCP4 ")?)
            .ok()?
            .split(' ')
            .next()?
            .parse()
            .ok(),
    }
}
