//! Keeps text and lists from outside short enough for a message.

use std::fmt::{self, Display};

use crate::secret::redact;

const EXCERPT_CHARACTERS: usize = 500;
/// Room for the excerpt and for any secret that its end would cut in two.
const SCANNED_CHARACTERS: usize = 16 << 10;

/// Text from a server, made fit for an error or an event: one line of at most 500 characters, with
/// every [`Secret`](crate::Secret) redacted.
pub fn excerpt(text: &str) -> String {
    let redacted = redact(&Clipped(text.trim(), SCANNED_CHARACTERS).to_string());
    one_line(Clipped(&redacted, EXCERPT_CHARACTERS).to_string())
}

/// A line break would let text from outside forge a log line.
pub(crate) fn one_line(text: String) -> String {
    if text.contains(char::is_control) { text.replace(char::is_control, " ") } else { text }
}

/// A list for a step or an event: `a, b, c, d, e and 7 more`.
pub fn first_few(items: impl IntoIterator<Item = impl Display>) -> String {
    abridge(items, 5, ", ")
}

pub(crate) fn abridge(
    items: impl IntoIterator<Item = impl Display>,
    most: usize,
    separator: &str,
) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(separator),
        more => format!("{} and {more} more", shown.join(separator)),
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
    fn clipping_respects_characters() {
        assert_eq!(Clipped("ééé", 2).to_string(), "éé...");
        assert_eq!(Clipped("ééé", 3).to_string(), "ééé");
    }
}
