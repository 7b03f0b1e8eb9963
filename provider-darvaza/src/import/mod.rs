//! `import`: a cloud-config from the pools that MetalLB or kube-vip's cloud provider has.

mod draft;
mod kube_vip;
mod metallb;

use ccm_core::{Error, Kube, Result};

use self::draft::Import;

pub(crate) async fn run(kube: &Kube) -> Result<String> {
    let mut import = Import::default();
    metallb::read(kube, &mut import).await?;
    kube_vip::read(kube, &mut import).await?;
    if import.pools.is_empty() && import.losses.is_empty() {
        let problem =
            "the cluster has no IPAddressPool, and no pool in the ConfigMap kube-system/kubevip";
        return Err(Error::invalid(problem).remedy("check --context"));
    }
    Ok(import.render())
}
