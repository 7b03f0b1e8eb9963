//! The five providers: each one's program and simulated cloud, and what its manual says it can do.

use anyhow::Result;
use ccm_core::App;
use sandbox::{ControlPlane, Options, Simulator};
use sandbox_cloudstack::{AddressState, CloudStack, Variety};

/// The simulator scans its whole pool for each listing, and a run needs few addresses.
const CLOUDSTACK_ADDRESSES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Provider {
    Harvester,
    Cloudstack,
    Stackit,
    Rancher,
    Darvaza,
}

impl Provider {
    pub fn app(self) -> App {
        match self {
            Self::Harvester => App::new(provider_harvester::Harvester),
            Self::Cloudstack => App::new(provider_cloudstack::CloudStack::default()),
            Self::Stackit => App::new(provider_stackit::Stackit),
            Self::Rancher => App::new(provider_rancher::Rancher::default()),
            Self::Darvaza => App::new(provider_darvaza::Darvaza::default()),
        }
    }

    /// `variety` is any number, and picks one of the installations that the simulator knows.
    pub async fn start_cloud(
        self,
        options: Options,
        variety: u8,
        cluster: &ControlPlane,
    ) -> Result<Box<dyn Simulator>> {
        Ok(match self {
            Self::Harvester => {
                Box::new(sandbox_harvester::Harvester::start(options, cluster).await?)
            }
            Self::Cloudstack => Box::new(cloudstack(options, variety, cluster).await?),
            Self::Stackit => Box::new(sandbox_stackit::Stackit::start(options, cluster).await?),
            Self::Rancher => Box::new(sandbox_rancher::Rancher::start(options, cluster).await?),
            Self::Darvaza => Box::new(sandbox_darvaza::Darvaza::start(options, cluster).await?),
        })
    }

    /// Whether there is a cloud API, which can fail and which two clusters can share.
    pub fn has_cloud(self) -> bool {
        self != Self::Darvaza
    }

    /// Whether a load balancer forwards to members. The others only reserve an address.
    pub fn has_members(self) -> bool {
        matches!(self, Self::Cloudstack | Self::Stackit | Self::Rancher)
    }

    pub fn has_routes(self) -> bool {
        matches!(self, Self::Cloudstack | Self::Stackit)
    }

    /// On Rancher a load balancer has its host's address, which it shares and cannot keep.
    pub fn owns_addresses(self) -> bool {
        self != Self::Rancher
    }
}

impl std::fmt::Display for Provider {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

async fn cloudstack(options: Options, variety: u8, cluster: &ControlPlane) -> Result<CloudStack> {
    let cloud = CloudStack::start(options, cluster).await?;
    let mut state = cloud.state();
    match variety % 4 {
        _ if options.has_routes => {}
        0 => Variety::V4_17.install(&mut state),
        1 => Variety::V4_20.install(&mut state),
        _ => {}
    }
    let mut free = 0;
    state.addresses.retain(|_, address| {
        free += usize::from(address.state == AddressState::Free);
        address.state != AddressState::Free || free <= CLOUDSTACK_ADDRESSES
    });
    drop(state);
    Ok(cloud)
}
