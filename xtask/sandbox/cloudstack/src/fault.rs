//! A call's refusal.

use serde_json::{Value, json};

/// A refusal. Its code is also the HTTP status.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub code: u16,
    pub text: String,
}

pub(crate) type Response = Result<Value, Fault>;

impl Fault {
    pub fn new(code: u16, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }

    pub fn parameter(text: impl Into<String>) -> Self {
        Self::new(431, text)
    }

    /// Refuses with code 431 if `wrong`.
    pub fn when(wrong: bool, text: &str) -> Result<(), Self> {
        if wrong { Err(Self::parameter(text)) } else { Ok(()) }
    }

    pub fn to_json(&self) -> Value {
        json!({"uuidList": [], "errorcode": self.code, "cserrorcode": 9999, "errortext": self.text})
    }
}
