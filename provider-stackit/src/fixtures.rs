//! What the unit tests share.

use crate::config::Config;

pub(crate) const NETWORK: &str = "0e7304c0-0000-4000-8000-000000000001";

pub(crate) fn config() -> Config {
    Config::parse(&format!("projectId: p\nregion: eu01\nnetworkId: {NETWORK}")).unwrap()
}
