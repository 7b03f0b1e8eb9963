//! `check -f`. What kubectl or the controller would refuse is a failure, and what the controller
//! would serve with a Warning is a warning.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::apply::Allocator;
use super::input::Input;
use super::rules;
use super::sharing::conflicts;
use crate::client::{Fence, KubeOptions};
use crate::cloud::address::name::Naming;
use crate::commands::finding::Findings;
use crate::commands::survey::{Report, count};
use crate::config::exposure;
use crate::controllers::service::defaults::Defaults;
use crate::controllers::service::lint::Lint;
use crate::controllers::service::members::Policy;
use crate::controllers::service::names::Names;
use crate::controllers::service::planner::Planner;
use crate::panics::contain_async;
use crate::{
    Cloud, Error, Flags, Goal, Kube, Metrics, Notice, Profile, Provider, Read, Result, Service,
    Setup, Traits,
};

const CHECK: &str = "manifests";

pub(in crate::commands) async fn check(provider: &dyn Provider, flags: Flags) -> Result<Report> {
    let (profile, input) = (provider.profile(), Input::read(&flags, "default")?);
    let options = KubeOptions::new(&Metrics::default(), &Fence::default());
    let kube = Kube::absent("check -f reads no cluster", KubeOptions { is_empty: true, ..options });
    let setup = Setup::new(flags, crate::host::environment(), kube);
    let (cluster, mut findings) = (setup.cluster(), Findings::default());
    let defaults = Defaults { flags: setup.flags(), profile: &profile };
    defaults.check()?;
    let cloud = read_config(provider, &setup, &mut findings).await;

    // Overlays hold one Service several times over. With one UID, its copies are no rivals.
    let (mut allocator, mut uids) = (Allocator::new(&[]), BTreeMap::new());
    let stored = Vec::from_iter(input.services.iter().map(|manifest| {
        let mut service = allocator.apply(&manifest.object, None).ok()?;
        service.metadata.uid = uids.entry(&manifest.key).or_insert(service.metadata.uid).clone();
        cluster.classes.covers(&service).then(|| Arc::new(defaults.apply(&service).into_owned()))
    }));
    let ours = Vec::from_iter(stored.iter().flatten().cloned());
    cluster.services().fill(ours.clone());
    cluster.identity.assume(crate::random_uuid().to_string());
    let (names, conflicts) = (Names::new(cluster, &profile), conflicts(&ours, &profile));
    let planner = cloud.as_ref().map(|cloud| Planner::new(cloud, cluster, setup.flags(), &names));
    if let (Some(Err(error)), [_, ..]) = (&planner, &ours[..]) {
        findings.warn(CHECK, format!("no Service would be served, since {error}"));
    }

    input.faults.iter().for_each(|fault| findings.fail(CHECK, fault));
    for (manifest, service) in input.services.iter().zip(&stored) {
        let warnings = rules::broken_on_some_servers(&manifest.object);
        let mut verdict = Verdict { failures: manifest.faults.clone(), warnings };
        if let Some(service) = service {
            verdict.lint(service, setup.flags(), &profile);
            verdict.refuse(conflicts.get(&service.key()).cloned());
            if let (Some(Ok(planner)), []) = (&planner, &verdict.failures[..]) {
                verdict.plan(planner, service).await;
            }
        }
        let about = |text: &str| format!("{}: Service {}: {text}", manifest.file, manifest.key);
        verdict.failures.iter().for_each(|it| findings.fail(CHECK, about(it)));
        // The controller also gives a Warning for some of what it refuses.
        verdict.warnings.retain(|it| !verdict.failures.iter().any(|failure| failure.contains(it)));
        verdict.warnings.iter().for_each(|it| findings.warn(CHECK, about(it)));
    }
    findings.conclude(
        CHECK,
        Ok(format!("{} with no problem", count(ours.len(), "LoadBalancer Service"))),
    );
    let has_warning = findings.has_warning();
    let mut report = findings.report_up_to(usize::MAX);
    if has_warning && setup.flags().text("fail-on") == "warnings" {
        (report.exit_code, report.json["ok"]) = (1, false.into());
    }
    Ok(report)
}

/// The cloud, if `--cloud-config` is given and the provider can plan from that alone.
async fn read_config(
    provider: &dyn Provider,
    setup: &Setup,
    findings: &mut Findings,
) -> Option<Cloud> {
    const CHECK: &str = "cloud-config";
    let read = contain_async(async {
        let Some(()) = setup.cloud_config(|_| Ok(()))? else { return Ok(None) };
        provider.check_config(setup).await.map(Some)
    });
    let result = read.await.transpose()?;
    findings
        .conclude(CHECK, result.as_ref().map(|_| "it can be read".into()).map_err(Error::clone));
    let mut cloud = result.ok()??;
    cloud.profile = provider.profile();
    Some(cloud)
}

/// What would become of a new Service.
struct Verdict {
    failures: Vec<String>,
    warnings: Vec<String>,
}

impl Verdict {
    fn lint(&mut self, service: &Service, flags: &Flags, profile: &Profile) {
        let (lint, policy) =
            (Lint::of(service, profile), Policy::of(service, flags, Traits::default()));
        let is_named =
            profile.keep_address().is_some_and(|keep| Naming::key(service, &keep).is_some());
        self.note(&lint.warnings);
        self.refuse(lint.refusals.into_iter().chain(lint.objection).chain(policy.refusals));
        self.refuse(exposure::check_unnamed(service, profile.addresses, is_named).err());
        match profile.service_check.map_or(Ok(Vec::new()), |check| check(service)) {
            Ok(notices) => self.note(&notices),
            Err(error) => self.refuse([error]),
        }
    }

    async fn plan(&mut self, planner: &Planner<'_>, service: &Arc<Service>) {
        let planning = async {
            let desired = planner.desired(service.clone(), planner.members(service).await?);
            planner.plan(Goal::Serve(&desired), Instant::now(), Read::Normal).await
        };
        match planning.await {
            Ok((plan, _)) => {
                self.note(plan.notices());
                self.refuse(plan.refusal());
            }
            Err(error) => self.refuse([error]),
        }
    }

    fn refuse(&mut self, errors: impl IntoIterator<Item = Error>) {
        errors.into_iter().for_each(|error| add(&mut self.failures, error.to_string()));
    }

    fn note(&mut self, notices: &[Notice]) {
        let warnings = notices.iter().filter(|notice| notice.is_warning);
        warnings.for_each(|warning| add(&mut self.warnings, warning.message.clone()));
    }
}

fn add(messages: &mut Vec<String>, message: String) {
    if !messages.contains(&message) {
        messages.push(message);
    }
}
