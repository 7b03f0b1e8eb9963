//! Booleans and durations as Go spells them, and URLs.

use std::time::Duration;

use reqwest::Url;

use crate::panics::contain;
use crate::text::Clipped;
use crate::{Error, Result};

/// Go's largest duration. Staying below it keeps every later addition to an instant from overflowing.
const LONGEST: Duration = Duration::from_nanos(i64::MAX.unsigned_abs());

/// Reads what Go's `strconv.ParseBool` reads.
pub fn parse_bool(text: &str) -> Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err(Error::invalid(format!(
            "\"{}\" is not a boolean; write true or false",
            Clipped(text, 40)
        ))),
    }
}

/// Reads a Go duration that is not negative.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let parsed = contain(|| Ok(text.parse::<kube::core::Duration>().ok()))?;
    parsed
        .filter(|duration| text.contains(|c: char| c.is_ascii_digit()) && !duration.is_negative())
        .map(Duration::from)
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| {
            Error::invalid(format!(
                "\"{}\" is not a duration; write one such as 30s or 1h30m",
                Clipped(text, 40)
            ))
        })
}

/// Reads the URL of an API. The error leaves the text out, since it may hold a password.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    match url {
        None => Err(Error::invalid("this is not a URL that starts with http:// or https://")),
        Some(url) if url.username().is_empty() && url.password().is_none() => Ok(url),
        Some(_) => Err(Error::invalid("the URL holds a user or password")
            .remedy("give the credentials in their own settings")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, millis) in
            [("0", 0), ("1m0s", 60_000), ("1.5h", 5_400_000), ("1000µs", 1), ("+2s", 2000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in
            ["", "+", "5", "1d", "-1s", "s", "1 s", "9999999999h", "99999999999999999999999h"]
        {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn booleans_read_as_in_go() {
        assert_eq!(
            ["T", "0", "yes", ""].map(|text| parse_bool(text).ok()),
            [Some(true), Some(false), None, None]
        );
    }
}
