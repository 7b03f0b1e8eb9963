//! The Helm charts: where they are, and their values.

#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;

pub use values::Values;

/// The folder of one chart.
pub fn folder(chart: &str) -> PathBuf {
    crate::root().join("charts").join(chart)
}
