//! Quotes the cloud-config in messages.

/// Enough for a range of two IPv6 addresses.
const LONGEST: usize = 80;

/// The text in quotes, cut so that a long name cannot swell every message that repeats it.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
