//! Keeps text and lists from outside short enough for a message.

use std::fmt::{self, Display};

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
    fn clipping_respects_characters() {
        assert_eq!(Clipped("ééé", 2).to_string(), "éé...");
        assert_eq!(Clipped("ééé", 3).to_string(), "ééé");
    }
}
