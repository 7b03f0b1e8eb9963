//! A name server that has only `A` records.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use tokio::net::UdpSocket;

/// The API server's name, which is in no hosts file.
pub const API_HOST: &str = "api.cluster.test";
pub const RESOLV_CONF: &str = "nameserver 127.0.0.1\n";

const HEADER: usize = 12;

/// Serves until the run ends.
pub async fn serve<F>(address: IpAddr, resolve: impl Fn(String) -> F + Send + 'static) -> Result<()>
where
    F: Future<Output = Option<Ipv4Addr>> + Send,
{
    let socket = UdpSocket::bind((address, 53)).await?;
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            if let Some((name, question)) = read_question(&query[..length]) {
                let found = resolve(name).await;
                socket.send_to(&response(&query[..2], question, found), client).await.ok();
            }
        }
    });
    Ok(())
}

/// The name that is asked for, and the question as it came.
fn read_question(query: &[u8]) -> Option<(String, &[u8])> {
    let (mut labels, mut rest) = (Vec::new(), query.get(HEADER..)?);
    while let [length @ 1..=u8::MAX, after @ ..] = rest {
        let (label, after) = after.split_at_checked((*length).into())?;
        labels.push(str::from_utf8(label).ok()?);
        rest = after;
    }
    // A name ends with a zero, and is followed by two bytes each of type and class.
    Some((labels.join("."), query.get(HEADER..query.len() - rest.len() + 5)?))
}

fn response(id: &[u8], question: &[u8], address: Option<Ipv4Addr>) -> Vec<u8> {
    let address = address.filter(|_| question.ends_with(&[0, 1, 0, 1]));
    // A pointer to the question's name, type A, class IN, no caching, and four bytes of address.
    let record =
        address.map(|it| [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4][..], &it.octets()].concat());
    let flags_and_counts = [0x85, 0x80, 0, 1, 0, u8::from(record.is_some()), 0, 0, 0, 0];
    [id, &flags_and_counts, question, &record.unwrap_or_default()].concat()
}
