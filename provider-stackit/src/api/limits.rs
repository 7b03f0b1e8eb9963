//! How large a response may be. Two bytes of JSON can decode to hundreds, so size alone bounds nothing.

use ccm_core::{Error, Result};

/// What an object costs once decoded, in other values.
const VALUES_PER_OBJECT: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub bytes: usize,
    objects: usize,
}

impl Limits {
    /// The largest load balancer has 20 pools of 1,000 targets.
    pub const ONE_RESOURCE: Self = Self { bytes: 4 << 20, objects: 25_000 };
    /// A listing of servers cannot be paged, and carries each one's user data.
    pub const SERVERS: Self = Self { bytes: 128 << 20, objects: 100_000 };
    /// A hundred load balancers with four pools of 250 targets.
    pub const WHOLE_PAGE: Self = Self { bytes: 8 << 20, objects: 110_000 };
    /// Little is kept of each item.
    pub const PAGE: Self = Self { bytes: 32 << 20, objects: 1_000_000 };

    /// Counts punctuation, which errs only upward and needs no parser.
    pub fn check(self, json: &[u8]) -> Result<()> {
        let (mut objects, mut values) = (0, 0);
        for byte in json {
            match byte {
                b'{' => objects += 1,
                b'[' | b',' => values += 1,
                _ => {}
            }
        }
        let (most, unit) = match self.objects {
            most if objects > most => (most, "objects"),
            most if values > most * VALUES_PER_OBJECT => (most * VALUES_PER_OBJECT, "values"),
            _ => return Ok(()),
        };
        Err(Error::transient(format!("the response is over the limit of {most} JSON {unit}")))
    }
}
