//! Who is calling, which account the call acts on, and what the caller's role allows.

use std::collections::HashMap;

use super::model::{OTHER_PROJECT_ID, PROJECT_ID};
use super::validation::Refusal;

pub const ADMIN_ID: &str = "1a1";
const USER_ID: &str = "1a9";

/// Whose API key it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The simulated environment's own.
    Environment,
    /// The one that Cattle injects into a container whose agent role is `environmentAdmin`.
    Injected,
    /// As [`Injected`](Self::Injected), for the agent role `environment`.
    InjectedPlain,
    /// Another environment's.
    OtherEnvironment,
    /// A user's, who is a member of the simulated environment and sees it only by selecting it.
    Member,
    /// As [`Member`](Self::Member), but every write is refused.
    ReadOnly,
    /// An administrator's, who sees every environment's hosts until one is selected.
    Admin,
}

impl Role {
    /// The id and kind of the key's own account.
    pub(crate) fn account(self) -> (&'static str, &'static str) {
        match self {
            Self::Environment => (PROJECT_ID, "project"),
            Self::Injected => (PROJECT_ID, "projectadmin"),
            Self::InjectedPlain => (PROJECT_ID, "environment"),
            Self::OtherEnvironment => (OTHER_PROJECT_ID, "project"),
            Self::Member | Self::ReadOnly => (USER_ID, "user"),
            Self::Admin => (ADMIN_ID, "admin"),
        }
    }

    /// The account that a call acts on, if it selects this project or none.
    pub(crate) fn select(self, project: Option<&str>) -> Result<&'static str, Refusal> {
        match (self, project) {
            (_, None) => Ok(self.account().0),
            (Self::OtherEnvironment | Self::Admin, Some(OTHER_PROJECT_ID)) => Ok(OTHER_PROJECT_ID),
            (role, Some(PROJECT_ID)) if role != Self::OtherEnvironment => Ok(PROJECT_ID),
            _ => Err(Refusal::new(403, "Forbidden")),
        }
    }
}

/// The server's keys. As on a new server, access control starts off.
#[derive(Default)]
pub struct AccessControl {
    pub is_on: bool,
    /// Secret and role by access key.
    pub keys: HashMap<String, (String, Role)>,
}

impl AccessControl {
    /// With access control off, a wrong or absent key is the administrator's unless the caller objects.
    pub fn authenticate(
        &self,
        credentials: Option<&(String, String)>,
        is_enforced: bool,
    ) -> Result<Role, Refusal> {
        let key = credentials.and_then(|(access, secret)| {
            self.keys.get(access).filter(|(known, _)| known == secret).map(|(_, role)| *role)
        });
        key.or((!self.is_on && !is_enforced).then_some(Role::Admin))
            .ok_or(Refusal::new(401, "Unauthorized"))
    }
}
