//! The node's name server. It knows one name, so a pod that reaches that name has resolved it.

use anyhow::Result;
use tokio::net::UdpSocket;

/// The API server's name, which is in no hosts file.
pub const API_HOST: &str = "api.cluster.test";
pub const RESOLV_CONF: &str = "nameserver 127.0.0.1\n";

const HEADER: usize = 12;

pub async fn serve() -> Result<()> {
    let socket = UdpSocket::bind("127.0.0.1:53").await?;
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            if let Some(answer) = answer(&query[..length]) {
                socket.send_to(&answer, client).await.ok();
            }
        }
    });
    Ok(())
}

/// 127.0.0.1 for our name's `A` record, and no records for any other question.
fn answer(query: &[u8]) -> Option<Vec<u8>> {
    // A name ends with a zero, and is followed by two bytes each of type and class.
    let name_length = query.get(HEADER..)?.iter().position(|byte| *byte == 0)?;
    let question = query.get(HEADER..HEADER + name_length + 5)?;
    let labels =
        API_HOST.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    let known = labels.chain([0, 0, 1, 0, 1]).eq(question.iter().copied());
    // A pointer to the question's name, type A, class IN, no caching, and four bytes of address.
    let record: &[u8] =
        if known { &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1] } else { &[] };
    let flags_and_counts = [0x85, 0x80, 0, 1, 0, u8::from(known), 0, 0, 0, 0];
    Some([&query[..2], &flags_and_counts, question, record].concat())
}
