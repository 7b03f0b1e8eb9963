//! Kubernetes' rules for names, keys and label values. One bad one would fail a whole write.

const LONGEST: usize = 63;

fn is_inner(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// Whether the API server accepts this as a label's value. The empty text is one.
pub fn is_label_value(text: &str) -> bool {
    label_value(text, '-') == text
}

/// The text as a label value: `filler` in place of each character that is not allowed, cut to 63
/// characters, with a letter or digit at each end.
pub fn label_value(text: &str, filler: char) -> String {
    let filled = text.chars().map(|c| if is_inner(c) { c } else { filler });
    let cut: String = filled.filter(|&c| is_inner(c)).take(LONGEST).collect();
    cut.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}

/// Whether this is a DNS label in lower case, as the name of a Service or a namespace must be.
pub(crate) fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    !text.is_empty() && text.chars().all(is_plain) && is_label_value(text)
}

pub(crate) fn is_domain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_name)
}

/// Whether this can be a label's key: `name` or `example.com/name`.
pub(crate) fn is_key(key: &str) -> bool {
    let (domain, name) = key.split_once('/').unwrap_or(("example.com", key));
    is_domain(domain) && !name.is_empty() && is_label_value(name)
}

/// Unlike a label's key, an annotation's may have capitals in its domain.
pub(crate) fn is_annotation_key(key: &str) -> bool {
    is_key(&key.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn the_rule_is_the_api_servers(text in r"([a-z ._-]|\PC){0,80}|[a-z._-]{0,70}") {
            let rule = regex_lite::Regex::new("^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$").unwrap();
            prop_assert!(rule.is_match(&label_value(&text, '_')));
            prop_assert_eq!(is_label_value(&text), rule.is_match(&text));
        }
    }
}
