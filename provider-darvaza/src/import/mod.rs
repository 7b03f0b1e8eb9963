//! `import`: a cloud-config from the pools that MetalLB or kube-vip's cloud provider has.

mod draft;
mod kube_vip;
mod metallb;

use ccm_core::{Cluster, Error, Result};

use self::draft::Import;

pub(crate) async fn run(cluster: &Cluster) -> Result<String> {
    let mut import = Import::default();
    metallb::read(cluster.kube(), &mut import).await?;
    kube_vip::read(cluster.kube(), &mut import).await?;
    if import.pools.is_empty() && import.losses.is_empty() {
        let problem = "the cluster has no IPAddressPool, and no pool in a ConfigMap named kubevip";
        return Err(Error::invalid(problem).remedy("check --context"));
    }
    cluster.nodes().synced().await?;
    import.render(&cluster.nodes().all())
}
