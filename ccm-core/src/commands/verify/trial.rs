//! The steps of `verify`, each of which waits until the cluster and the cloud have done their part.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::backend::Client;
use super::objects::{self, NAME, NAMESPACES, PODS};
use crate::client::{ACCOUNTS, WRITE_DEADLINE};
use crate::commands::finding::Findings;
use crate::commands::survey::Survey;
use crate::commands::terminal::say;
use crate::controllers::service::status;
use crate::text::path_segment;
use crate::{
    Error, ErrorKind, Goal, Kube, Object, Outcome, Patch, Profile, Read, Result, Service, excerpt,
    first_few,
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

pub(super) struct Trial<'a> {
    survey: &'a Survey,
    kube: Kube,
    client: Client,
    image: String,
    /// Also the token that the backend responds with.
    pub namespace: String,
    manifest: Value,
    /// The name of the step that is being taken.
    pub step: &'static str,
    step_began: Instant,
}

impl<'a> Trial<'a> {
    /// Fails before anything is created if the last step could not be taken.
    pub async fn prepare(survey: &'a Survey, image: Option<String>) -> Result<Self> {
        let (cluster, cloud) = (survey.cluster(), &survey.cloud);
        let kube = cluster.kube().unrestricted(WRITE_DEADLINE);
        let image = match image {
            Some(image) => image,
            None => running_image(&kube, &cloud.profile).await?,
        };
        let (manifest, client) = (objects::service(survey.flags(), PORTS[0])?, Client::new()?);
        survey.planner()?;
        tokio::try_join!(cluster.read_id(), survey.nodes(), cloud.probe_load_balancers())?;
        let namespace = format!("ccm-verify-{:08x}", fastrand::u32(..));
        let (step, step_began) = ("backend", Instant::now());
        Ok(Self { survey, kube, client, image, namespace, manifest, step, step_began })
    }

    pub fn introduction(&self) -> String {
        let (Self { namespace, image, .. }, [first, second]) = (self, PORTS);
        let (server, cloud) = (self.kube.server(), self.survey.cloud.profile.title);
        format!(
            "In the cluster at {server}, this creates and then deletes:\n  \
             the namespace {namespace}\n  a pod from {image}\n  \
             a LoadBalancer Service on TCP port {first} and then {second}, open to everyone, \
             for which {cloud} may charge\nCtrl-C stops it and cleans up.\n"
        )
    }

    /// It ends at the first step that fails.
    pub async fn take_steps(&mut self, findings: &mut Findings) -> Result<()> {
        let [first, second] = PORTS;
        self.begin("backend", "Starting the backend");
        self.pass(findings, &self.start_backend().await?);

        self.begin("address", "Creating the Service");
        let created = self.create_service().await?;
        let host = &created.ingress().first().map(ToString::to_string).unwrap_or_default();
        self.pass(findings, &format!("the Service is at {}", status::list(created.ingress())));

        self.begin("traffic", "Sending traffic");
        self.until_served(host, first).await?;
        self.pass(findings, &format!("{SERVED} requests in a row reached the backend"));

        self.begin("ports", "Changing the port");
        let edited = self.edit(json!({"ports": objects::ports(second)})).await?;
        let mut service = Service { status: created.status, ..edited };
        self.until_served(host, second).await?;
        self.until_refused(host, first).await?;
        self.pass(
            findings,
            &format!("the same address serves port {second}, and no longer {first}"),
        );

        self.begin("source-ranges", "Changing the source ranges");
        if let Some(why) = self.objection_to_ranges(service.clone()).await {
            findings.warn(self.step, format!("not tested: {why}"));
        } else {
            self.edit(json!({"loadBalancerSourceRanges": [NOBODY]})).await?;
            self.until_refused(host, second).await?;
            service.metadata = self.edit(json!({"loadBalancerSourceRanges": null})).await?.metadata;
            self.until_served(host, second).await?;
            self.pass(
                findings,
                "a client outside the ranges is refused, and served once they are cleared",
            );
        }

        self.begin("deletion", "Deleting the Service");
        self.delete_service().await?;
        self.until_refused(host, second).await?;
        self.pass(findings, "the Service is gone, and its address no longer reaches the backend");

        self.begin("cloud", "Looking for what is left in the cloud");
        self.until(async || self.find_nothing(&service).await).await?;
        self.pass(findings, "nothing of the Service is left");
        Ok(())
    }

    fn begin(&mut self, step: &'static str, title: &str) {
        say(&format!("{title}..."));
        (self.step, self.step_began) = (step, Instant::now());
    }

    fn pass(&self, findings: &mut Findings, detail: &str) {
        let seconds = self.step_began.elapsed().as_secs();
        findings.conclude(self.step, Ok(format!("{detail} ({seconds} s)")));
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
        self.until(async || {
            let account = self.kube.get::<Value>(&ACCOUNTS.path(namespace, "default")).await;
            match self.kube.create::<Value>(&PODS.path(namespace, ""), &pod).await {
                Err(error) if error.is_forbidden() && !matches!(account, Ok(Some(_))) => Err(error),
                result => Ok(result),
            }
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

    /// Returns it once it has an address.
    async fn create_service(&self) -> Result<Service> {
        let collection = Service::RESOURCE.path(&self.namespace, "");
        self.kube.create::<Service>(&collection, &self.manifest).await?;
        let served = async || {
            let service = self.kube.get::<Service>(&self.service_path()).await?;
            let service =
                service.ok_or(Error::transient("someone else has deleted the Service"))?;
            let why = status::condition(&service).map(|condition| excerpt(&condition.message));
            let why = why.unwrap_or_else(|| "check that a controller is running".into());
            match service.ingress() {
                [] => Err(Error::transient("the Service has no address").remedy(why)),
                _ => Ok(service),
            }
        };
        self.until(served).await
    }

    fn service_path(&self) -> String {
        Service::RESOURCE.path(&self.namespace, NAME)
    }

    async fn edit(&self, spec: Value) -> Result<Service> {
        self.kube.patch(&self.service_path(), &Patch::Merge(json!({"spec": spec}))).await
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

    async fn until_served(&self, host: &str, port: u16) -> Result<()> {
        let served = self.until(async || {
            for _ in 0..SERVED {
                self.client.call(host, port, &self.namespace).await?;
            }
            Ok(())
        });
        served.await.map_err(|error| {
            error.remedy("check the load balancer, and that this machine may reach its address")
        })
    }

    async fn until_refused(&self, host: &str, port: u16) -> Result<()> {
        self.until(async || {
            for _ in 0..REFUSED {
                if self.client.call(host, port, &self.namespace).await.is_ok() {
                    return Err(Error::transient(format!("port {port} still reaches the backend")));
                }
            }
            Ok(())
        })
        .await
    }

    /// Why the provider would refuse source ranges on the Service, if it would.
    async fn objection_to_ranges(&self, mut service: Service) -> Option<Error> {
        service.spec.load_balancer_source_ranges = vec![NOBODY.into()];
        let planner = self.survey.planner().ok()?;
        let members = planner.members(&service).await.ok()?;
        let desired = planner.desired(service.into(), members);
        let planned = planner.plan(Goal::Serve(&desired), Instant::now(), Read::Normal).await;
        let error = planned.map_or_else(Some, |(plan, _)| plan.refusal());
        error.filter(|error| error.kind() == ErrorKind::Invalid)
    }

    /// The plan for a deletion shows what is left.
    async fn find_nothing(&self, service: &Service) -> Result<()> {
        let (planner, goal) = (self.survey.planner()?, Goal::Delete(service));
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
        let (start, limit) = (Instant::now(), self.survey.flags().duration("verify-timeout"));
        loop {
            match attempt().await {
                Err(_) if start.elapsed() < limit => sleep(POLL).await,
                result => return result.map_err(|error| error.context(format!("after {limit:?}"))),
            }
        }
    }
}

/// The image of the controller that our chart installed.
async fn running_image(kube: &Kube, profile: &Profile) -> Result<String> {
    let selector = path_segment("app.kubernetes.io/component=cloud-controller-manager").to_string();
    let path = format!("{}?labelSelector={selector}&limit=20", PODS.path("", ""));
    let pods: Value = kube.get(&path).await?.unwrap_or_default();
    let (pods, name) = (pods["items"].as_array().into_iter().flatten(), profile.binary_name());
    let mut images = pods.filter_map(|pod| pod["spec"]["containers"][0]["image"].as_str());
    images.find(|image| image.contains(&name)).map(excerpt).ok_or_else(|| {
        Error::invalid(format!(
            "no controller runs an image named {name}, and the backend needs one"
        ))
        .remedy(format_args!("name it, as in `{name} verify registry.example/team/{name}:v1`"))
    })
}
