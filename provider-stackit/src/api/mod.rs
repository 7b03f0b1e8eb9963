//! STACKIT's IaaS and network load balancer APIs: the wire, and no decisions.

pub(crate) mod client;
mod iaas;
mod nlb;
pub(crate) mod transport;
pub(crate) mod wire;

use std::sync::Arc;

use ccm_core::{Result, Setup, path_segment};
use reqwest::Url;

use self::client::Client;
use self::iaas::Iaas;
pub(crate) use self::nlb::EPHEMERAL_ADDRESS;
use self::nlb::Nlb;
use self::transport::Transport;
use crate::auth::Authenticator;
use crate::config::Config;

const EMERGENCY_TOKEN: &str = "STACKIT_LB_API_EMERGENCY_TOKEN";

/// The project's settings, and a client for each API.
pub(crate) struct Project {
    pub config: Config,
    pub authenticator: Arc<Authenticator>,
    pub iaas: Iaas,
    pub nlb: Nlb,
    /// For the routing table of the pods' routes, if there is one.
    pub table: Option<Client>,
}

impl Project {
    /// Finds the credentials, without a call.
    pub fn connect(setup: &Setup, config: Config) -> Result<Self> {
        let transport = Transport::new(setup)?;
        let authenticator = Arc::new(Authenticator::discover(setup, transport.clone())?);
        let emergency = setup.env(EMERGENCY_TOKEN).map(|token| {
            let host = config.load_balancer_api.as_ref().map_or("no URL", Url::authority);
            tracing::warn!("calling the load balancer API at {host} with {EMERGENCY_TOKEN}");
            Arc::new(Authenticator::fixed(EMERGENCY_TOKEN, token, transport.clone()))
        });
        let (project, region) = (path_segment(&config.project_id), path_segment(&config.region));
        let prefix =
            |base: &Url, path: &str| format!("{}/{path}", base.as_str().trim_end_matches('/'));
        let in_project = format!("v2/projects/{project}/regions/{region}");
        let iaas = Client {
            transport,
            authenticator: authenticator.clone(),
            prefix: Ok(prefix(&config.iaas_api, &in_project)),
            setting: "iaasApi",
            scope: "global.projectId and global.region",
        };
        let nlb = Client {
            authenticator: emergency.unwrap_or(authenticator.clone()),
            prefix: config.load_balancer_api.clone().map(|base| prefix(&base, &in_project)),
            setting: "loadBalancerApi",
            ..iaas.clone()
        };
        let table = config.routing_table.as_ref().map(|table| Client {
            prefix: table.path.clone().map(|path| prefix(&config.iaas_api, &path)),
            scope: match table.is_in_vpc {
                true => "global.vpcId and route.routingTableId",
                false => "global.organizationId, global.areaId and route.routingTableId",
            },
            ..iaas.clone()
        });
        Ok(Self { config, authenticator, iaas: Iaas(iaas), nlb: Nlb(nlb), table })
    }

    /// For the `check` command: also makes the read that every sync starts with.
    pub async fn check(self: Arc<Self>) -> Result<String> {
        self.nlb.load_balancer(nlb::UNUSED_NAME).await?;
        self.nlb.probe().await.map(|()| "it responds for this project".to_owned())
    }

    /// For the `check` command: fails if we cannot tell whether a load balancer reaches the Nodes.
    pub async fn check_security_groups(self: Arc<Self>) -> Result<String> {
        let loss = "a Service may be Ready although they keep its load balancer out";
        let groups = self.iaas.security_groups().await.map_err(|it| it.context(loss))?;
        Ok(format!("{} can be read", groups.len()))
    }

    /// For the `check` command: fails if no further load balancer or credential would fit.
    pub async fn check_quota(self: Arc<Self>) -> Result<String> {
        let quota = self.nlb.quota().await?;
        Ok(format!("{} and {} in use", quota.load_balancers()?, quota.credentials()?))
    }
}

/// Whether it is a UUID as STACKIT writes them, in lower case.
pub(crate) fn is_uuid(text: &str) -> bool {
    uuid::Uuid::try_parse(text).is_ok_and(|uuid| uuid.to_string() == text)
}
