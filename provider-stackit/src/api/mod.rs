//! STACKIT's IaaS and network load balancer APIs: the wire, and no decisions.

mod client;
mod iaas;
mod nlb;
mod table;
pub(crate) mod transport;
pub(crate) mod wire;

use std::sync::Arc;

use ccm_core::{Result, Setup, path_segment};
use reqwest::Url;

use self::client::Client;
pub(crate) use self::iaas::Iaas;
pub(crate) use self::nlb::{EPHEMERAL_ADDRESS, Login, Nlb};
pub(crate) use self::table::Table;
use self::transport::Transport;
use crate::auth::Authenticator;
use crate::config::Config;

const EMERGENCY_TOKEN: &str = "STACKIT_LB_API_EMERGENCY_TOKEN";

pub(crate) struct Apis {
    pub iaas: Arc<Iaas>,
    pub nlb: Arc<Nlb>,
    pub table: Option<Table>,
    pub authenticator: Arc<Authenticator>,
}

impl Apis {
    /// Finds the credentials, without a call.
    pub fn connect(setup: &Setup, config: &Config) -> Result<Self> {
        let transport = Transport::new(setup)?;
        let authenticator = Arc::new(Authenticator::discover(setup, transport.clone())?);
        let emergency = setup.env(EMERGENCY_TOKEN).map(|token| {
            let host = config.load_balancer_api.as_ref().map_or("no URL", Url::authority);
            tracing::warn!("calling the load balancer API at {host} with {EMERGENCY_TOKEN}");
            Arc::new(Authenticator::fixed(EMERGENCY_TOKEN, token, transport.clone()))
        });
        let (project, region) = (path_segment(&config.project_id), path_segment(&config.region));
        let client = |base: Result<Url>, setting, authenticator: &Arc<Authenticator>| Client {
            transport: transport.clone(),
            authenticator: authenticator.clone(),
            prefix: base.map(|base| {
                let base = base.as_str().trim_end_matches('/');
                format!("{base}/v2/projects/{project}/regions/{region}")
            }),
            setting,
            scope: "global.projectId and global.region",
        };
        let table = config.routing_table.as_ref().map(|table| {
            let [organization, area, id] = [&table.organization_id, &table.area_id, &table.id].map(|it| path_segment(it));
            let base = config.iaas_api.as_str().trim_end_matches('/');
            Table(Client {
                prefix: Ok(format!("{base}/v2/organizations/{organization}/network-areas/{area}/regions/{region}/routing-tables/{id}")),
                scope: "global.organizationId, global.areaId and route.routingTableId",
                ..client(Ok(config.iaas_api.clone()), "iaasApi", &authenticator)
            })
        });
        let nlb_authenticator = emergency.as_ref().unwrap_or(&authenticator);
        let nlb = client(config.load_balancer_api.clone(), "loadBalancerApi", nlb_authenticator);
        Ok(Self {
            iaas: Arc::new(Iaas(client(Ok(config.iaas_api.clone()), "iaasApi", &authenticator))),
            nlb: Arc::new(Nlb(nlb)),
            table,
            authenticator,
        })
    }
}

/// Whether it is a UUID as STACKIT writes them, in lower case.
pub(crate) fn is_uuid(text: &str) -> bool {
    uuid::Uuid::try_parse(text).is_ok_and(|uuid| uuid.to_string() == text)
}
