//! For `plan -f`: the cluster's Services as they would be once the manifests are applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::apply::Allocator;
use super::input::{Input, Manifest};
use super::sharing::conflicts;
use crate::commands::survey::each;
use crate::{Error, Kube, Object, Profile, Result, Selection, Service, Setup, Store, path_segment};

/// What the manifests propose.
pub(in crate::commands) struct Proposal {
    /// The key of each of their Services, and what is wrong that no plan would show.
    pub services: BTreeMap<String, Option<Error>>,
    /// What is wrong with the files themselves.
    pub faults: Vec<String>,
}

impl Proposal {
    /// Fills the store of Services, which must not have started, in place of a watch. `None` without
    /// `--filename`.
    pub async fn make(setup: &Setup, profile: &Profile) -> Result<Option<Self>> {
        if !setup.flags().is_given("filename") {
            return Ok(None);
        }
        let (cluster, kube) = (setup.cluster(), setup.cluster().kube());
        let Input { services: manifests, faults, .. } =
            Input::read(setup.flags(), kube.namespace())?;
        let live = Store::<Service>::new(kube, Selection::all());
        live.synced().await?;
        let mut allocator = Allocator::new(&live.all());
        let mut all = BTreeMap::from_iter(live.all().into_iter().map(|it| (it.key(), it)));
        let read = async |manifest: &Manifest| match live.get(&manifest.key) {
            Some(service) => whole(kube, &service).await,
            None => Ok(None),
        };
        let objects = each("manifests", manifests.iter().collect(), read).await;
        let (mut services, mut ours) = (BTreeMap::new(), Vec::new());
        for (Manifest { file, key, object, faults }, live) in manifests.iter().zip(objects) {
            let applied = match faults.is_empty() {
                true => allocator.apply(object, live?.as_ref()).map(Arc::new),
                false => Err(Error::invalid(faults.join("; "))),
            };
            if let Ok(service) = &applied {
                all.insert(key.clone(), service.clone());
                ours.extend(cluster.classes.covers(service).then(|| service.clone()));
            }
            // Of two manifests for one Service the last counts, but kubectl fails on either.
            let fault: &mut Option<Error> = services.entry(key.clone()).or_default();
            *fault = fault.take().or(applied.err().map(|error| error.context(file)));
        }
        for (key, conflict) in conflicts(&ours, profile) {
            services.entry(key).or_default().get_or_insert(conflict);
        }
        cluster.services().fill(all.into_values());
        Ok(Some(Self { services, faults }))
    }
}

/// The Service with its field managers, which no store keeps. Every role may list, but not all may get.
async fn whole(kube: &Kube, service: &Service) -> Result<Option<Value>> {
    let collection = Service::RESOURCE.path(&service.metadata.namespace, "");
    let selector = path_segment(&format!("metadata.name={}", service.metadata.name));
    let list: Option<Value> = kube.get(&format!("{collection}?fieldSelector={selector}")).await?;
    Ok(list.and_then(|list| list["items"].get(0).cloned()))
}
