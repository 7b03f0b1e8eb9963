//! Keeps text and lists from outside short enough for a message.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::secret::redact;

const EXCERPT_CHARACTERS: usize = 500;
/// Room for the excerpt and for any secret that its end would cut in two.
const SCANNED_CHARACTERS: usize = 16 << 10;

/// Text from a server, made fit for an error or an event: one line of at most 500 characters, with
/// every [`Secret`](crate::Secret) redacted.
pub fn excerpt(text: &str) -> String {
    quote(text.trim(), EXCERPT_CHARACTERS)
}

/// The one way by which text from outside gets into an error.
pub(crate) fn quote(text: &str, characters: usize) -> String {
    let redacted = redact(&Clipped(text, SCANNED_CHARACTERS).to_string());
    one_line(Clipped(&redacted, characters).to_string())
}

/// A line break would let text from outside forge a log line.
pub(crate) fn one_line(text: String) -> String {
    let breaks = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    if text.contains(breaks) { text.replace(breaks, " ") } else { text }
}

/// Keeps each log record on one line, whatever its fields hold. A record comes in one write.
pub(crate) struct LogLines<W>(pub W);

impl<W: Write> Write for LogLines<W> {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(record.strip_suffix(b"\n").unwrap_or(record));
        self.0.write_all((one_line(text.into_owned()) + "\n").as_bytes())?;
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// A list for a step or an event: `a, b, c, d, e and 7 more`.
pub fn first_few(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(5).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// How long ago an object's timestamp was. One that is absent or unreadable counts as now.
pub(crate) fn age(timestamp: Option<&str>) -> Duration {
    let then = timestamp.and_then(|text| text.parse::<Timestamp>().ok());
    then.and_then(|then| crate::now().duration_since(then).try_into().ok()).unwrap_or_default()
}

/// A time in one unit, for people: `40 s`, `3 h`.
pub(crate) fn roughly(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Text cut to a number of characters.
pub(crate) struct Clipped<'a>(pub &'a str, pub usize);

impl Display for Clipped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(self.1) {
            Some((end, _)) => write!(f, "{}...", &self.0[..end]),
            None => f.write_str(self.0),
        }
    }
}

/// Escapes text so that it stays one segment of a URL's path.
pub fn path_segment(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encoding::utf8_percent_encode(text, RESERVED).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_says_how_much_is_left_out() {
        assert_eq!(first_few(0..0), "");
        assert_eq!(first_few(1..=5), "1, 2, 3, 4, 5");
        assert_eq!(first_few(1..=12), "1, 2, 3, 4, 5 and 7 more");
    }

    #[test]
    fn an_excerpt_is_one_line_and_cuts_no_secret_in_two() {
        let _secret = crate::Secret::new("t0ken-at-the-cut");
        assert_eq!(excerpt(" a\nb\u{1b}\n"), "a b ");
        let cut = excerpt(&format!("{}t0ken-at-the-cut and more", "x".repeat(495)));
        assert_eq!(&cut[490..], "xxxxx[reda...");
    }

    #[test]
    fn no_field_can_forge_a_log_line() {
        let files = sandbox::Scratch::new().unwrap();
        let path = files.write("log", "").unwrap();
        let file = std::fs::File::options().append(true).open(&path).unwrap();
        let log =
            tracing_subscriber::fmt().with_writer(move || LogLines(file.try_clone().unwrap()));
        tracing::subscriber::with_default(log.finish(), || {
            tracing::warn!(service = %"a\r\nINFO b", "c\nINFO d\u{2028}e");
        });
        let log = std::fs::read_to_string(path).unwrap();
        assert!(log.ends_with("c INFO d e service=a  INFO b\n"), "{log}");
        assert_eq!(log.lines().count(), 1);
    }

    #[test]
    fn clipping_respects_characters() {
        assert_eq!(Clipped("ééé", 2).to_string(), "éé...");
        assert_eq!(Clipped("ééé", 3).to_string(), "ééé");
    }
}
