//! The fixed facts about a provider, and the permissions that `check` tests.

use super::address::name::KEEP_ADDRESS;
use crate::config::Annotation;
use crate::config::exposure::Addresses;
use crate::{Flag, Metric, Notice, Result, Service};

type ServiceCheck = fn(&Service) -> Result<Vec<Notice>>;

/// When Services can share a named address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// If their ports differ in number or in protocol.
    #[default]
    ByPortAndProtocol,
    /// If their ports differ in number.
    ByPort,
    /// An address has one Service at a time.
    Never,
}

/// What the framework must know before it reads the command line.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Profile {
    pub(crate) name: &'static str,
    pub(crate) binary: Option<&'static str>,
    pub(crate) title: &'static str,
    pub(crate) version: &'static str,
    pub(crate) aliases: Vec<&'static str>,
    pub(crate) flags: Vec<Flag>,
    pub(crate) defaults: Vec<(&'static str, &'static str)>,
    pub(crate) annotations: Vec<Annotation>,
    pub(crate) prefixes: Vec<&'static str>,
    pub(crate) ignored_annotations: Vec<&'static str>,
    pub(crate) service_check: Option<ServiceCheck>,
    pub(crate) lacks_ipv6: bool,
    pub(crate) addresses: Addresses,
    pub(crate) proxy_filters_sources: bool,
    /// The other names of `keep-address`, if the cloud has named addresses.
    keep_aliases: Option<&'static [&'static str]>,
    pub(crate) sharing: Sharing,
    /// The name and the help of each.
    pub(crate) commands: Vec<(&'static str, &'static str)>,
    pub(crate) metrics: Vec<Metric>,
    pub(crate) permissions: Vec<Permission>,
    pub(crate) help_on_error: Option<&'static str>,
}

impl Profile {
    /// `name` is the value of `--cloud-provider`, and `title` is how people write it.
    pub fn new(name: &'static str, title: &'static str) -> Self {
        Self { name, title, version: env!("CARGO_PKG_VERSION"), ..Self::default() }
    }

    /// The binary's version, when it is not the framework's.
    pub fn with_version(self, version: &'static str) -> Self {
        Self { version, ..self }
    }

    /// The binary's name, when it is not `ccm-<name>`.
    pub fn with_binary_name(self, binary: &'static str) -> Self {
        Self { binary: Some(binary), ..self }
    }

    pub(crate) fn binary_name(&self) -> String {
        self.binary.map_or_else(|| format!("ccm-{}", self.name), str::to_owned)
    }

    /// Another value that `--cloud-provider` may have.
    pub fn with_alias(mut self, alias: &'static str) -> Self {
        self.aliases.push(alias);
        self
    }

    /// The provider's own flags.
    pub fn with_flags(mut self, flags: &[Flag]) -> Self {
        self.flags.extend(flags);
        self
    }

    /// Adds a boolean flag of this name, which prints every flag after a start-up error.
    pub fn with_help_on_error(self, flag: &'static str) -> Self {
        let help = "Print every flag after a start-up error";
        Self { help_on_error: Some(flag), ..self }
            .with_flags(&[Flag::boolean(flag, "false", help).advanced()])
    }

    /// Another default for one of the framework's flags.
    pub fn with_default(mut self, flag: &'static str, value: &'static str) -> Self {
        self.defaults.push((flag, value));
        self
    }

    /// The annotations that it reads or writes, for the reference page and for telling typos.
    pub fn with_annotations(mut self, annotations: &[Annotation]) -> Self {
        self.annotations.extend(annotations);
        self
    }

    /// A prefix under which any annotation that it does not know earns a Warning.
    pub fn with_annotation_prefix(mut self, prefix: &'static str) -> Self {
        self.prefixes.push(prefix);
        self
    }

    /// Keys under its prefixes that are no typos, though they have no effect.
    pub fn with_ignored_annotations(mut self, keys: &[&'static str]) -> Self {
        self.ignored_annotations.extend(keys);
        self
    }

    /// What `check -f` runs on each Service, with no cloud: the error and the notices that a plan
    /// for a new Service would give.
    pub fn with_service_check(self, check: fn(&Service) -> Result<Vec<Notice>>) -> Self {
        Self { service_check: Some(check), ..self }
    }

    /// Makes a Service that needs an IPv6 address earn a Warning.
    pub fn without_ipv6(self) -> Self {
        Self { lacks_ipv6: true, ..self }
    }

    /// Says that it has internal load balancers, and obeys [`Exposure`](crate::Exposure) beside its
    /// `own` annotation for them. Otherwise a new Service that asks to be internal is refused.
    pub fn with_internal(self, own: Annotation) -> Self {
        Self { addresses: Addresses::PublicOrPrivate(own), ..self }
    }

    /// Says that its addresses come from the operator's own pools. Another provider's key for
    /// "internal" then earns a Warning, and the Service is served.
    pub fn with_address_pools(self) -> Self {
        Self { addresses: Addresses::FromPools, ..self }
    }

    /// Says that it leaves source ranges to the service proxy, which reads only the Service's
    /// field. A new Service that has them only in the annotation is refused.
    pub fn with_source_ranges_by_proxy(self) -> Self {
        Self { proxy_filters_sources: true, ..self }
    }

    /// Says that it stores the mark that an [`Assignment`](crate::Assignment) gives. Otherwise a Service that
    /// asks for a named address is refused. `keep_aliases` are other names for `keep-address`.
    pub fn with_named_addresses(self, keep_aliases: &'static [&'static str]) -> Self {
        Self { keep_aliases: Some(keep_aliases), ..self }
    }

    /// Lets `check -f` and `plan -f` find the Services that the cloud would refuse to put on one address.
    pub fn with_sharing(self, sharing: Sharing) -> Self {
        Self { sharing, ..self }
    }

    pub(crate) fn keep_address(&self) -> Option<Annotation> {
        self.keep_aliases.map(|aliases| KEEP_ADDRESS.with_aliases(aliases))
    }

    /// A command of its own, which [`Provider::run_command`](crate::Provider::run_command) carries out.
    pub fn with_command(mut self, name: &'static str, help: &'static str) -> Self {
        self.commands.push((name, help));
        self
    }

    /// Metrics for the reference page.
    pub fn with_metrics(mut self, metrics: &[Metric]) -> Self {
        self.metrics.extend(metrics);
        self
    }

    /// Kubernetes permissions that it needs beyond the controllers' own.
    pub fn with_permissions(mut self, permissions: &[Permission]) -> Self {
        self.permissions.extend(permissions);
        self
    }
}

/// Verbs on a Kubernetes resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Permission {
    pub(crate) verbs: &'static [&'static str],
    pub(crate) group: &'static str,
    pub(crate) resource: &'static str,
    pub(crate) namespace: &'static str,
    pub(crate) name: &'static str,
    pub(crate) loss: Option<&'static str>,
}

impl Permission {
    /// In every namespace. `resource` may be of the form `nodes/status`; the core group is `""`.
    pub const fn new(
        verbs: &'static [&'static str],
        group: &'static str,
        resource: &'static str,
    ) -> Self {
        Self { verbs, group, resource, namespace: "", name: "", loss: None }
    }

    /// Only in one namespace and, unless `name` is empty, on one object.
    pub const fn on(self, namespace: &'static str, name: &'static str) -> Self {
        Self { namespace, name, ..self }
    }

    /// Makes its absence a warning. `loss` completes "without it, ...".
    pub const fn optional(self, loss: &'static str) -> Self {
        Self { loss: Some(loss), ..self }
    }
}
