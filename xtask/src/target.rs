//! The cloud that a task runs against: the provider's simulator, or a real server.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use sandbox::{ControlPlane, Options, Real, RealServer, Setup, Simulator, Stage};

use crate::provider::Provider;

/// Evaluates `$body` with `$cloud` naming the provider's [`Real`].
macro_rules! with_real {
    ($provider:expr, $cloud:ident => $body:expr) => {
        match $provider {
            Provider::Cloudstack => {
                type $cloud = sandbox_cloudstack::RealCloudStack;
                $body
            }
            Provider::Rancher => {
                type $cloud = sandbox_rancher::RealRancher;
                $body
            }
            other => bail!("--server does not work with {}", other.name()),
        }
    };
}

#[derive(Debug, Default, clap::Args)]
pub struct Target {
    /// The API of an empty test server, whose admin's keys are in CCM_SERVER_KEY and CCM_SERVER_SECRET
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
    /// The kind of account and network to make on that server; a wrong name lists them
    #[arg(long, value_name = "NAME", requires = "server")]
    setup: Option<String>,
}

impl Target {
    fn real_server(&self) -> Result<RealServer> {
        let variable = |name| std::env::var(name).with_context(|| format!("--server needs {name}"));
        Ok(RealServer {
            url: self.server.clone().context("no --server is given")?,
            key: variable("CCM_SERVER_KEY")?,
            secret: variable("CCM_SERVER_SECRET")?,
        })
    }

    /// The setup that was asked for, or else all that the provider has.
    pub fn setups(&self, provider: Provider) -> Result<Vec<Setup>> {
        let all = with_real!(provider, Cloud => Cloud::SETUPS);
        let Some(name) = &self.setup else { return Ok(all.to_vec()) };
        let names = || Vec::from_iter(all.iter().map(|it| it.name)).join(", ");
        let found = all.iter().find(|it| it.name == name);
        Ok(vec![*found.with_context(|| format!("the setups are {}", names()))?])
    }

    /// A stage on the simulator, or in the first of the [`setups`](Self::setups). Close its cloud
    /// afterwards.
    pub async fn stage(
        &self,
        provider: Provider,
        binary: &Path,
        options: Options,
    ) -> Result<Box<Stage>> {
        match self.server {
            Some(_) => self.stage_in(self.setups(provider)?[0], provider, binary, options).await,
            None => provider.stage(binary, options).await,
        }
    }

    pub async fn differences(
        &self,
        setup: Setup,
        provider: Provider,
        seeds: Range<u64>,
    ) -> Result<Vec<String>> {
        with_real!(provider, Cloud => {
            let cloud = Cloud::connect(&self.real_server()?, setup, Options::default()).await?;
            let differences = cloud.differences(seeds).await;
            cloud.close().await.and(differences)
        })
    }

    pub async fn stage_in(
        &self,
        setup: Setup,
        provider: Provider,
        binary: &Path,
        options: Options,
    ) -> Result<Box<Stage>> {
        let (server, cluster) = (self.real_server()?, ControlPlane::start().await?);
        with_real!(provider, Cloud => {
            let cloud = Cloud::connect(&server, setup, options).await?;
            Ok(Box::new(Stage::assemble(binary, cluster, cloud).await?))
        })
    }
}
