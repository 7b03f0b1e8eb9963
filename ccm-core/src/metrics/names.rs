//! The metrics of every binary. Names without the `ccm_` prefix, with their labels and buckets, are
//! upstream's, so that existing dashboards keep working.

use super::Metric;

const LATENCY: &[f64] = &[0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0];
const NODE_DELAY: &[f64] = &[1.0, 4.0, 16.0, 64.0, 256.0, 1024.0];
const DOUBLING: &[f64] = &[
    1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0,
    16384.0,
];
const QUEUE: &[f64] = &[1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0];

macro_rules! metrics {
    ($($name:ident = $kind:ident $arguments:tt;)*) => {
        $(pub(crate) const $name: Metric = Metric::$kind $arguments;)*
        pub(crate) const ALL: &[Metric] = &[$($name),*];
    };
}

metrics! {
    CLOUD_REQUESTS = counter(
        "ccm_cloud_requests_total", &["operation", "code"], "Cloud calls, by HTTP status or `error`");
    CLOUD_REQUEST_DURATION = histogram(
        "ccm_cloud_request_duration_seconds", &["operation"], LATENCY, "Time that cloud calls take");
    RECONCILES = counter(
        "ccm_reconcile_total", &["controller", "result"], "Passes over one object: `ok`, `waiting` or the kind of error");
    RECONCILE_DURATION = histogram(
        "ccm_reconcile_duration_seconds", &["controller"], LATENCY, "Time that a pass over one object takes");
    SERVICES_PENDING = gauge(
        "ccm_services_pending", &[], "Services of ours whose load balancer is not ready");
    SERVICE_NOT_READY = gauge(
        "ccm_service_not_ready_seconds", &["name", "reason"], "How long a Service has not been Ready, and why. Only the 100 that have waited longest are listed");
    SERVICE_WITHOUT_POD = gauge(
        "ccm_service_without_ready_pod", &["name"], "1 for a Ready Service whose selector finds no ready pod; at most 100");
    NODE_UNINITIALIZED = gauge(
        "ccm_node_uninitialized_seconds", &["name"], "The age of a Node that still has its start-up taint. Only the 100 oldest are listed");
    CREDENTIALS_REMAINING = gauge(
        "ccm_credentials_remaining_seconds", &[], "Time until the cloud's credentials expire, if that is known");
    ORPHANS = gauge(
        "ccm_orphans", &["kind"], "What `cleanup` lists, counted every `--drift-check-period`: `marked` or `unmarked` orphans, and `kept` addresses");
    NODE_DELETIONS = counter(
        "ccm_node_deletions_total", &["result"], "Nodes of vanished machines: `deleted`, `held` or `failed`");
    CONFIG_RELOADS = counter(
        "ccm_config_reloads_total", &["result"], "Changes of the cloud-config: `applied`, `failed` or `refused`");
    CONFIG_IS_CURRENT = gauge(
        "ccm_config_last_reload_successful", &[], "0 while the controller has rejected the cloud-config in the files and uses the previous one. A restart would load the rejected one");
    BUILD_INFO = gauge(
        "kubernetes_build_info", &["git_version", "platform"], "Always 1, labelled with this binary's version");
    LEADER = gauge(
        "leader_election_master_status", &["name"], "1 while this replica holds the Lease");
    RUNNING_CONTROLLERS = gauge(
        "running_managed_controllers", &["name", "manager"], "1 for each running controller");
    KUBERNETES_REQUESTS = counter(
        "rest_client_requests_total", &["code", "host", "method"], "Requests to the API server");
    TAINT_REMOVAL_DELAY = histogram(
        "node_controller_cloud_provider_taint_removal_delay_seconds", &[], NODE_DELAY,
        "Time from a Node's creation to the removal of its start-up taint");
    INITIAL_NODE_SYNC_DELAY = histogram(
        "node_controller_initial_node_sync_delay_seconds", &[], NODE_DELAY,
        "Time from a Node's creation to its initialisation");
    MEMBER_UPDATES = counter(
        "service_controller_loadbalancer_sync_total", &[], "Updates of a load balancer's members");
    MEMBER_UPDATE_ERRORS = counter(
        "service_controller_nodesync_error_total", &[], "Failed updates of a load balancer's members");
    MEMBER_UPDATE_DELAY = histogram(
        "service_controller_nodesync_latency_seconds", &[], DOUBLING,
        "Time from a change of the Nodes to the end of one load balancer's update");
    MEMBER_UPDATE_DURATION = histogram(
        "service_controller_update_loadbalancer_host_latency_seconds", &[], DOUBLING,
        "Time that one update of members takes");
    ROUTE_SYNCS = counter(
        "route_controller_route_sync_total", &[], "Passes over the routes");
    QUEUE_DEPTH = gauge(
        "workqueue_depth", &["name"], "Keys waiting for a worker");
    QUEUE_UNFINISHED = gauge(
        "workqueue_unfinished_work_seconds", &["name"], "Summed age of the work in progress");
    QUEUE_LONGEST = gauge(
        "workqueue_longest_running_processor_seconds", &["name"], "Age of the oldest work in progress");
    QUEUE_ADDS = counter(
        "workqueue_adds_total", &["name"], "Keys queued");
    QUEUE_RETRIES = counter(
        "workqueue_retries_total", &["name"], "Keys queued again after a failure");
    QUEUE_WAIT = histogram(
        "workqueue_queue_duration_seconds", &["name"], QUEUE, "Time that keys wait for a worker");
    QUEUE_WORK = histogram(
        "workqueue_work_duration_seconds", &["name"], QUEUE, "Time that work on a key takes");
}
