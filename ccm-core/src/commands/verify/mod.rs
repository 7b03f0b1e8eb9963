//! `verify`: an acceptance test of whichever controller is running, with real traffic.
//!
//! It writes only to Kubernetes, in a namespace of its own. The cloud's fence stays closed.

pub(crate) mod backend;
mod objects;
mod trial;

use serde_json::Value;

use self::objects::PODS;
use self::trial::{Step, Trial};
use super::finding::{Finding, Findings, Status};
use super::survey::Survey;
use super::terminal::say;
use crate::app::signals::Signals;
use crate::client::WRITE_DEADLINE;
use crate::text::path_segment;
use crate::{Cloud, Error, Kube, Profile, Result, excerpt};

pub(super) async fn run(
    survey: &Survey<'_>,
    profile: &Profile,
    cloud: &Cloud,
    image: Option<String>,
    signals: &Signals,
) -> Result<Findings> {
    let kube = survey.setup.cluster().kube().unrestricted(WRITE_DEADLINE);
    let prepare = async {
        let image = match image {
            Some(image) => image,
            None => running_image(&kube, profile).await?,
        };
        Trial::prepare(survey, cloud, kube.clone(), image).await
    };
    let prepared = signals.stop.run_until_cancelled(prepare).await;
    let mut trial = prepared.ok_or_else(interrupted)??;
    say(&trial.introduction(profile));

    let mut findings = Vec::new();
    for step in Step::ALL {
        say(&format!("{}...", step.title()));
        let result = signals.stop.run_until_cancelled(trial.take(step)).await;
        let finding = result.unwrap_or_else(|| Err(interrupted()));
        findings.push(finding.unwrap_or_else(|error| Finding::failed(step.name(), error)));
        if findings.last().is_some_and(|finding| finding.status == Status::Failed) {
            break;
        }
    }
    say("Cleaning up...");
    let cleaned = signals.hurry.run_until_cancelled(trial.clean_up()).await;
    let cleaned = cleaned.unwrap_or_else(|| Err(interrupted())).map_err(|error| {
        error.remedy(format_args!("run `kubectl delete namespace {}`", trial.namespace))
    });
    findings.push(Finding::of("clean-up", cleaned));
    Ok(Findings::new(findings))
}

fn interrupted() -> Error {
    Error::transient("interrupted")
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
