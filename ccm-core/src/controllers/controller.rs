//! A control loop, as the program registers it.

use futures::FutureExt;
use futures::future::BoxFuture;

use super::context::Context;
use crate::{Cloud, Flags, Permission, Result};

type Run = Box<dyn FnOnce(Context) -> BoxFuture<'static, Result<()>> + Send>;

/// A control loop that runs on the leader, if `--controllers` allows it.
#[must_use]
pub struct Controller {
    pub(crate) name: &'static str,
    pub(crate) aliases: Vec<&'static str>,
    pub(crate) client_name: &'static str,
    pub(crate) event_source: &'static str,
    pub(crate) permissions: Vec<Permission>,
    /// Whether it has anything to do, which decides if `check` and `plan` consider it.
    pub(crate) applies: fn(&Cloud, &Flags) -> bool,
    pub(crate) run: Run,
}

impl Controller {
    /// `run` is called once, when this replica has become the leader. It should return soon after
    /// [`Context::stopping`]. An earlier `Ok` means that it has nothing to do; an error or a panic
    /// ends the process.
    pub fn new<F>(name: &'static str, run: impl FnOnce(Context) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (aliases, permissions, run) =
            (Vec::new(), Vec::new(), Box::new(|context| run(context).boxed()));
        Self {
            name,
            aliases,
            client_name: name,
            event_source: name,
            permissions,
            applies: |_, _| true,
            run,
        }
    }

    /// Another name for it in `--controllers`. The first one also labels its metrics.
    pub fn with_alias(mut self, alias: &'static str) -> Self {
        self.aliases.push(alias);
        self
    }

    /// Its ServiceAccount under `--use-service-account-credentials`, in place of its name.
    pub fn with_client_name(self, client_name: &'static str) -> Self {
        Self { client_name, ..self }
    }

    /// The Kubernetes permissions that `check` tests for it.
    pub fn with_permissions(mut self, permissions: &[Permission]) -> Self {
        self.permissions.extend(permissions);
        self
    }

    pub(crate) fn short_name(&self) -> &'static str {
        self.aliases.first().unwrap_or(&self.name)
    }

    pub(super) fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.aliases.contains(&name)
    }
}

/// An integer flag that was checked at start not to be negative.
pub(super) fn count_flag(flags: &Flags, name: &str) -> usize {
    usize::try_from(flags.integer(name)).unwrap_or_default()
}
