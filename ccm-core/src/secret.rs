//! Secrets, and the one place that takes them out of text from outside.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Deserializer};

use crate::host::if_simulated;
use crate::sync::Locked;

const REDACTED: &str = "[redacted]";
/// A shorter one would match ordinary words, and their absence would give it away.
const SHORTEST: usize = 4;

/// For the whole process, since a cloud may quote a secret in the response to any client.
static LIVE: Mutex<Vec<Weak<str>>> = Mutex::new(Vec::new());

fn with_live<T>(visit: impl FnOnce(&mut Vec<Weak<str>>) -> T) -> T {
    if_simulated!(process => visit(&mut process.secrets.locked()));
    visit(&mut LIVE.locked())
}

/// A key, password or token. While it or a clone exists, [`excerpt`](crate::excerpt) and the errors
/// made from responses replace it with `[redacted]`.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<str>);

impl Secret {
    /// Wrap each form that is sent, such as the Base64 of a Basic login as well as its password.
    /// Percent-encoding and JSON's escapes are covered.
    pub fn new(text: impl AsRef<str>) -> Self {
        let text = Arc::from(text.as_ref());
        with_live(|live| {
            live.retain(|secret| secret.strong_count() > 0);
            live.push(Arc::downgrade(&text));
        });
        Self(text)
    }

    /// The text, to put into a request.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input).map(Self::new)
    }
}

pub(crate) fn redact(text: &str) -> String {
    let mut secrets: Vec<Arc<str>> =
        with_live(|live| live.iter().filter_map(Weak::upgrade).collect());
    secrets.retain(|secret| secret.len() >= SHORTEST);
    // One secret may hold another, and would be left half readable.
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let spellings = secrets.iter().flat_map(|secret| {
        let in_query: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        let in_json = serde_json::Value::from(&**secret).to_string();
        let in_json = in_json[1..in_json.len() - 1].to_owned();
        [secret.to_string(), in_query.replace('+', "%20"), in_query, in_json]
    });
    spellings.fold(text.to_owned(), |text, spelling| text.replace(&spelling, REDACTED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_redacted_in_each_spelling_while_it_is_in_use() {
        let quoted = r#"k3y "q"/z, k3y+%22q%22%2Fz, k3y%20%22q%22%2Fz, k3y \"q\"/z"#;
        let secret = Secret::new("k3y \"q\"/z");
        assert_eq!(redact(quoted), [REDACTED; 4].join(", "));
        assert_eq!(format!("{secret:?}"), REDACTED);
        drop(secret);
        assert_eq!(redact(quoted), quoted);
    }
}
