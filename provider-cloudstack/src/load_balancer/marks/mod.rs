//! The names, tags and descriptions that say whose a resource is. Clouds hold them, so their forms
//! never change.

pub mod address_name;
mod base_name;
pub mod owner;

pub use self::base_name::{BaseName, Layout, is_acl_reason};
pub use self::owner::{OWNER_TAG, Owner};
