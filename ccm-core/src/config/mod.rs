//! Readers for what people write: cloud-configs, annotations and Go-style values.

mod annotation;
pub(crate) mod exposure;
pub(crate) mod file;
pub mod ini;
mod values;
pub mod yaml;

pub use annotation::Annotation;
pub use values::{parse_bool, parse_duration, parse_url};
