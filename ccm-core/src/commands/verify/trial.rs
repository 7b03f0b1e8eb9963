//! The steps of `verify`, each of which waits until the cluster and the cloud have done their part.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backend::Client;
use super::objects::{self, NAME, NAMESPACES, PODS};
use crate::commands::finding::Finding;
use crate::commands::survey::Survey;
use crate::controllers::service::status;
use crate::{
    Cloud, Error, ErrorKind, Goal, Kube, Object, Outcome, Patch, Profile, Read, Result, Service,
    excerpt, first_few,
};

/// Away from the well-known ports, since some load balancers take the port on a host.
const PORTS: [u16; 2] = [18080, 18081];
/// Reserved for documentation, so no client has it.
const NOBODY: &str = "192.0.2.255/32";
/// Requests in a row that must succeed, so that more than one member is tried.
const SERVED: usize = 20;
/// Requests in a row that must fail.
const REFUSED: usize = 3;
const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(super) enum Step {
    Backend,
    Address,
    Traffic,
    Ports,
    SourceRanges,
    Deletion,
    Cloud,
}

impl Step {
    pub const ALL: [Self; 7] = [
        Self::Backend,
        Self::Address,
        Self::Traffic,
        Self::Ports,
        Self::SourceRanges,
        Self::Deletion,
        Self::Cloud,
    ];

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Backend => ("backend", "Starting the backend"),
            Self::Address => ("address", "Creating the Service"),
            Self::Traffic => ("traffic", "Sending traffic"),
            Self::Ports => ("ports", "Changing the port"),
            Self::SourceRanges => ("source-ranges", "Changing the source ranges"),
            Self::Deletion => ("deletion", "Deleting the Service"),
            Self::Cloud => ("cloud", "Looking for what is left in the cloud"),
        }
    }

    pub fn name(self) -> &'static str {
        self.words().0
    }

    pub fn title(self) -> &'static str {
        self.words().1
    }
}

pub(super) struct Trial<'a> {
    survey: &'a Survey<'a>,
    cloud: &'a Cloud,
    kube: Kube,
    client: Client,
    image: String,
    /// Also the token that the backend responds with.
    pub namespace: String,
    manifest: Value,
    /// As it was last seen with its address.
    service: Service,
}

impl<'a> Trial<'a> {
    /// Fails before anything is created if the last step could not be taken.
    pub async fn prepare(
        survey: &'a Survey<'a>,
        cloud: &'a Cloud,
        kube: Kube,
        image: String,
    ) -> Result<Self> {
        let (manifest, client) =
            (objects::service(survey.setup.flags(), PORTS[0])?, Client::new()?);
        let namespace = format!("ccm-verify-{:08x}", fastrand::u32(..));
        let service = Service::default();
        let trial = Self { survey, cloud, kube, client, image, namespace, manifest, service };
        trial.survey.planner(trial.cloud)?;
        tokio::try_join!(survey.cluster_id(), survey.nodes(), cloud.probe_load_balancers())?;
        Ok(trial)
    }

    pub fn introduction(&self, profile: &Profile) -> String {
        format!(
            "In the cluster at {}, this creates and then deletes:\n  \
             the namespace {}\n  a pod from {}\n  \
             a LoadBalancer Service on TCP port {} and then {}, open to everyone, \
             for which {} may charge\nCtrl-C stops it and cleans up.\n",
            self.kube.server(),
            self.namespace,
            self.image,
            PORTS[0],
            PORTS[1],
            profile.title,
        )
    }

    pub async fn take(&mut self, step: Step) -> Result<Finding> {
        let start = Instant::now();
        let detail = match step {
            Step::Backend => self.start_backend().await?,
            Step::Address => self.create_service().await?,
            Step::Traffic => {
                self.until_served(PORTS[0]).await?;
                format!("{SERVED} requests in a row reached the backend")
            }
            Step::Ports => {
                self.edit(json!({"ports": objects::ports(PORTS[1])})).await?;
                self.until_served(PORTS[1]).await?;
                self.until_refused(PORTS[0]).await?;
                format!("the same address serves port {}, and no longer {}", PORTS[1], PORTS[0])
            }
            Step::SourceRanges => {
                if let Some(why) = self.objection_to_ranges().await {
                    return Ok(Finding::warning(step.name(), format!("not tested: {why}")));
                }
                self.edit(json!({"loadBalancerSourceRanges": [NOBODY]})).await?;
                self.until_refused(PORTS[1]).await?;
                self.edit(json!({"loadBalancerSourceRanges": null})).await?;
                self.until_served(PORTS[1]).await?;
                "a client outside the ranges is refused, and served once they are cleared".into()
            }
            Step::Deletion => {
                self.delete_service().await?;
                self.until_refused(PORTS[1]).await?;
                "the Service is gone, and its address no longer reaches the backend".into()
            }
            Step::Cloud => {
                self.until(async || self.find_nothing().await).await?;
                "nothing of the Service is left".into()
            }
        };
        Ok(Finding::ok(step.name(), format!("{detail} ({} s)", start.elapsed().as_secs())))
    }

    /// A create may have been cut off, so this goes by the names alone.
    pub async fn clean_up(&self) -> Result<String> {
        self.delete(&NAMESPACES.path("", &self.namespace)).await?;
        self.delete_service().await?;
        Ok(format!("the Service is gone, and namespace {} is being deleted", self.namespace))
    }

    async fn start_backend(&self) -> Result<String> {
        let (namespace, pod) = (&self.namespace, objects::pod(&self.image, &self.namespace));
        self.kube.create::<Value>(&NAMESPACES.path("", ""), &objects::namespace(namespace)).await?;
        // A pod is refused until its namespace has a ServiceAccount.
        self.until(async || match self.kube.create(&PODS.path(namespace, ""), &pod).await {
            Err(error) if error.to_string().contains("serviceaccount") => Err(error),
            result => Ok(result.map(|_: Value| ())),
        })
        .await??;
        self.until(async || {
            let pod: Value = self.kube.get(&PODS.path(namespace, NAME)).await?.unwrap_or_default();
            let (status, node) = (&pod["status"], pod["spec"]["nodeName"].as_str());
            let container = &status["containerStatuses"][0];
            if container["ready"] == true {
                return Ok(format!("it runs on Node {}", excerpt(node.unwrap_or_default())));
            }
            let why =
                [&container["state"]["waiting"]["message"], &status["conditions"][0]["message"]];
            let why = why.into_iter().find_map(Value::as_str).unwrap_or("it has not started");
            Err(Error::transient(format!("the pod is not ready: {}", excerpt(why))))
        })
        .await
    }

    async fn create_service(&mut self) -> Result<String> {
        let collection = Service::RESOURCE.path(&self.namespace, "");
        self.kube.create::<Service>(&collection, &self.manifest).await?;
        let served = self.until(async || {
            let service = self.read_service().await?;
            if !service.ingress().is_empty() {
                return Ok(service);
            }
            let why = status::condition(&service).map(|condition| excerpt(&condition.message));
            let why = why.unwrap_or_else(|| "check that a controller is running".into());
            Err(Error::transient("the Service has no address").remedy(why))
        });
        self.service = served.await?;
        Ok(format!("the Service is at {}", status::list(self.service.ingress())))
    }

    fn service_path(&self) -> String {
        Service::RESOURCE.path(&self.namespace, NAME)
    }

    async fn read_service(&self) -> Result<Service> {
        let service = self.kube.get(&self.service_path()).await?;
        service.ok_or_else(|| Error::transient("someone else has deleted the Service"))
    }

    async fn edit(&mut self, spec: Value) -> Result<()> {
        let patch = Patch::Merge(json!({"spec": spec}));
        let edited: Service = self.kube.patch(&self.service_path(), &patch).await?;
        self.service = Service { status: self.service.status.clone(), ..edited };
        Ok(())
    }

    async fn delete(&self, path: &str) -> Result<()> {
        match self.kube.get::<Value>(path).await? {
            Some(it) if it["metadata"]["deletionTimestamp"].is_null() => {
                self.kube.delete(path, it["metadata"]["uid"].as_str().unwrap_or_default()).await
            }
            _ => Ok(()),
        }
    }

    async fn delete_service(&self) -> Result<()> {
        let path = self.service_path();
        self.delete(&path).await?;
        self.until(async || match self.kube.get::<Service>(&path).await? {
            None => Ok(()),
            Some(_) => Err(Error::transient("the Service still waits for its finalizer")),
        })
        .await
    }

    async fn call(&self, port: u16) -> Result<()> {
        let host = self.service.ingress().first().map(ToString::to_string).unwrap_or_default();
        self.client.call(&host, port, &self.namespace).await
    }

    async fn until_served(&self, port: u16) -> Result<()> {
        let served = self.until(async || {
            for _ in 0..SERVED {
                self.call(port).await?;
            }
            Ok(())
        });
        served.await.map_err(|error| {
            error.remedy("check the load balancer, and that this machine may reach its address")
        })
    }

    async fn until_refused(&self, port: u16) -> Result<()> {
        self.until(async || {
            for _ in 0..REFUSED {
                if self.call(port).await.is_ok() {
                    return Err(Error::transient(format!("port {port} still reaches the backend")));
                }
            }
            Ok(())
        })
        .await
    }

    /// Why the provider would refuse source ranges on the Service, if it would.
    async fn objection_to_ranges(&self) -> Option<Error> {
        let mut service = self.service.clone();
        service.spec.load_balancer_source_ranges = vec![NOBODY.into()];
        let planner = self.survey.planner(self.cloud).ok()?;
        let members = planner.members(&service).await.ok()?;
        let desired = planner.desired(service.into(), members);
        let planned = planner.plan(Goal::Serve(&desired), Instant::now(), Read::Normal).await;
        let error = planned.map_or_else(Some, |(plan, _)| plan.refusal());
        error.filter(|error| error.kind() == ErrorKind::Invalid)
    }

    /// The plan for a deletion shows what is left.
    async fn find_nothing(&self) -> Result<()> {
        let (planner, goal) = (self.survey.planner(self.cloud)?, Goal::Delete(&self.service));
        let (plan, _) = planner.plan(goal, Instant::now(), Read::Direct).await?;
        let steps = plan.steps().map(|step| &step.description);
        let warnings = plan.notices().iter().filter(|it| it.is_warning).map(|it| &it.message);
        let waiting = match plan.outcome() {
            Outcome::Pending { why, .. } => Some(why),
            _ => None,
        };
        match first_few(steps.chain(warnings).chain(waiting)).as_str() {
            "" => Ok(()),
            left => Err(Error::transient(format!("the cloud is not clean: {left}"))),
        }
    }

    /// Repeats `attempt` until it succeeds. After `--verify-timeout`, its last error stands.
    async fn until<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let (start, limit) = (Instant::now(), self.survey.setup.flags().duration("verify-timeout"));
        loop {
            match attempt().await {
                Err(_) if start.elapsed() < limit => sleep(POLL).await,
                result => return result.map_err(|error| error.context(format!("after {limit:?}"))),
            }
        }
    }
}
