//! Installations that differ in ways that a controller must cope with.

use crate::{Cloud, Role};

/// A server's version, its kind of network and the key that a cluster gets there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variety {
    /// 4.17.0 with an isolated network. Rules take no CIDRs, and tags outlive an address's release.
    V4_17,
    /// 4.20 with a VPC. A rule's CIDRs are fixed when it is created.
    V4_20,
    /// 4.22 with an isolated network.
    V4_22,
    /// 4.22 with a VPC, under the role that the CloudStack Kubernetes Service gives a project's cluster.
    KubernetesService,
}

impl Variety {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::V4_17, Self::V4_20, Self::V4_22, Self::KubernetesService];

    /// Sets up a cloud that has no VM yet. The key is no admin's, and jobs queue per network.
    pub fn install(self, cloud: &mut Cloud) {
        let (version, role) = match self {
            Self::V4_17 => ("4.17.0.1", Role::User),
            Self::V4_20 => ("4.20.1.0", Role::User),
            Self::V4_22 => ("4.22.0.0", Role::User),
            Self::KubernetesService => ("4.22.0.0", Role::KubernetesService),
        };
        let settings = &mut cloud.settings;
        (settings.version, settings.role) = (version.into(), role);
        (settings.in_project, settings.serial_jobs) = (true, true);
        if matches!(self, Self::V4_20 | Self::KubernetesService) {
            cloud.use_vpc("custom");
        }
    }
}
