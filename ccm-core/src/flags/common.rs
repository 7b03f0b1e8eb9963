//! The flags that every binary takes, apart from those of the HTTPS server.

use super::Flag;

pub(crate) const CLOUD: &[Flag] = &[
    Flag::text("cloud-config", "", "Path of the cloud's configuration; reloaded when it changes"),
    Flag::text(
        "cluster-name",
        "kubernetes",
        "Name of this cluster, unique among those that share the cloud",
    )
    .inherited(),
    Flag::text("cloud-provider", "", "Name of the provider; if given, it must be this binary's")
        .advanced(),
];

pub(crate) const KUBERNETES: &[Flag] = &[
    Flag::text(
        "kubeconfig",
        "",
        "Path of a kubeconfig; without one, the pod's service account is used",
    ),
    Flag::text("context", "", "The kubeconfig's context to use, in place of its current one"),
    Flag::text("master", "", "URL of the API server; overrides the kubeconfig's").advanced(),
    Flag::number(
        "kube-api-qps",
        "0",
        "Requests a second to the API server for each client; 0 for no limit",
    )
    .advanced(),
    Flag::integer("kube-api-burst", "30", "Requests allowed at once above --kube-api-qps")
        .advanced(),
    Flag::boolean(
        "use-service-account-credentials",
        "false",
        "Give each controller its own service account",
    )
    .inherited()
    .advanced(),
];

pub(crate) const CONTROLLERS: &[Flag] = &[
    Flag::list(
        "controllers",
        "*",
        "Controllers to run: * for all, a name to add one, -name to drop one",
    ),
    Flag::text("load-balancer-class", "", "Also serve Services with this loadBalancerClass"),
    Flag::boolean(
        "ignore-classless-services",
        "false",
        "Leave Services with no loadBalancerClass alone",
    ),
    Flag::boolean(
        "drain-cordoned-nodes",
        "true",
        "Take cordoned Nodes, Nodes that are being removed and stopped machines out of load balancers",
    ),
    Flag::boolean(
        "follow-endpoints",
        "true",
        "Send a Local Service's traffic only to Nodes with a pod. With no flag, that is done on Rancher and on a fast CloudStack; giving true does it on every cloud",
    ),
    Flag::boolean(
        "readiness-gate",
        "true",
        "Watch pods, and make those that list our readiness gate wait for their load balancers",
    ),
    Flag::list(
        "default-annotations",
        "",
        "Annotations for the Services that lack them, as key=value",
    ),
    Flag::integer(
        "max-members",
        "0",
        "Under externalTrafficPolicy Cluster, the most Nodes in a load balancer; 0 for the cloud's limit",
    ),
    Flag::duration(
        "drift-check-period",
        "10m",
        "How often each load balancer is checked; 0 for never",
    ),
    Flag::boolean(
        "mark-existing",
        "false",
        "Write this cluster's ID on adopted cloud resources at once. Otherwise each gets it when it next changes",
    )
    .advanced(),
    Flag::duration(
        "address-change-delay",
        "30s",
        "How long a Service's address must be missing from the cloud before it gets another, or is deleted without it",
    )
    .advanced(),
    Flag::duration(
        "mass-deletion-delay",
        "5m",
        "How long Nodes are kept when many or all machines vanish at once; 0 for no delay",
    )
    .advanced(),
    Flag::boolean("refresh-node-labels", "false", "Keep type, zone and region labels current"),
    Flag::boolean(
        "taint-out-of-service",
        "false",
        "Give the out-of-service taint to Nodes of stopped machines",
    ),
    Flag::duration(
        "node-status-update-frequency",
        "5m",
        "How often Node addresses are read from the cloud",
    )
    .advanced(),
    Flag::duration(
        "node-monitor-period",
        "5s",
        "How soon a Node that is not Ready is checked again; later pauses are longer",
    )
    .advanced(),
    Flag::integer(
        "concurrent-service-syncs",
        "64",
        "How many Services are worked on at once. With no flag, the number falls to 4 as the cluster grows",
    )
    .advanced(),
    Flag::integer("concurrent-node-syncs", "32", "How many Nodes are worked on at once").advanced(),
    Flag::integer(
        "concurrent-node-lifecycle-syncs",
        "0",
        "How many Nodes are checked at once for a lost machine; 0 uses --concurrent-node-syncs",
    )
    .advanced(),
    Flag::integer(
        "concurrent-node-status-updates",
        "0",
        "How many Nodes have their addresses read at once; 0 uses most of --concurrent-node-syncs",
    )
    .advanced(),
    Flag::boolean(
        "configure-cloud-routes",
        "true",
        "Give each Node a route to its pods, if the cloud-config names a route table",
    )
    .advanced(),
    Flag::text(
        "cluster-cidr",
        "",
        "The pod network, as one CIDR or one of each family. Only routes inside it are changed",
    )
    .advanced(),
    Flag::duration(
        "route-reconciliation-period",
        "10s",
        "How often routes are checked. With no flag, --drift-check-period applies in place of this default",
    )
    .advanced(),
    Flag::list(
        "feature-gates",
        "",
        "Name=bool pairs. Only CloudControllerManagerWatchBasedRoutesReconciliation has an effect",
    )
    .advanced(),
];

pub(crate) const ELECTION: &[Flag] = &[
    Flag::boolean("leader-elect", "true", "Hold a Lease, so that one replica acts at a time"),
    Flag::duration(
        "leader-elect-lease-duration",
        "15s",
        "How long a standby waits before it takes a Lease that is not renewed",
    )
    .advanced(),
    Flag::duration(
        "leader-elect-renew-deadline",
        "10s",
        "How long the leader goes on working while it cannot renew the Lease",
    )
    .advanced(),
    Flag::duration(
        "leader-elect-retry-period",
        "2s",
        "Pause between attempts to take or renew the Lease",
    )
    .advanced(),
    Flag::text("leader-elect-resource-name", "cloud-controller-manager", "Name of the Lease")
        .inherited()
        .advanced(),
    Flag::text("leader-elect-resource-namespace", "kube-system", "Namespace of the Lease")
        .advanced(),
    Flag::text("leader-elect-resource-lock", "leases", "Kind of lock; only leases exists")
        .advanced(),
];

pub(crate) const COMMANDS: &[Flag] = &[
    Flag::list(
        "filename",
        "",
        "For check and plan: manifests that are not applied yet; a file, a folder or -",
    )
    .short('f'),
    Flag::text("namespace", "", "The namespace of the manifests that name none").short('n'),
    Flag::text(
        "fail-on",
        "changes",
        "What counts as failure. For plan: changes (any change) or disruptive. For check -f: warnings",
    ),
    Flag::boolean(
        "inherit-flags",
        "true",
        "For status, check, plan, instances and verify: use the leader's value for each flag that you do not give",
    )
    .advanced(),
    Flag::boolean("yes", "false", "Let cleanup delete what it lists"),
    Flag::boolean("dry-run", "false", "Let hand-over show its steps and write nothing"),
    Flag::text(
        "cluster-id",
        "",
        "For cleanup and hand-over: the ID of a cluster that no longer exists",
    ),
    Flag::duration("verify-timeout", "10m", "How long verify waits for each change").advanced(),
    Flag::list("verify-annotations", "", "key=value pairs for the Service that verify creates")
        .advanced(),
];

pub(crate) const OUTPUT: &[Flag] = &[
    Flag::integer("v", "0", "Log detail: 3 adds debug lines, 5 adds every request").short('v'),
    Flag::text("logging-format", "text", "Log format: text or json"),
    Flag::text("output", "table", "Format of a command's result: table or json").short('o'),
    Flag::boolean("help", "false", "Show the everyday flags").short('h'),
    Flag::boolean("help-all", "false", "Show every flag"),
    Flag::boolean("version", "false", "Show the version"),
];

const fn ignored_text(name: &'static str) -> Flag {
    Flag::text(name, "", "").ignored()
}

const fn ignored_boolean(name: &'static str) -> Flag {
    Flag::boolean(name, "false", "").ignored()
}

const fn ignored_duration(name: &'static str) -> Flag {
    Flag::duration(name, "0", "").ignored()
}

/// What Go controllers accept and we have no use for.
pub(crate) const IGNORED: &[Flag] = &[
    ignored_boolean("allow-untagged-cloud"),
    ignored_text("vmodule"),
    ignored_duration("log-flush-frequency"),
    ignored_boolean("log-text-split-stream"),
    ignored_boolean("log-json-split-stream"),
    ignored_text("log-text-info-buffer-size"),
    ignored_text("log-json-info-buffer-size"),
    ignored_duration("min-resync-period"),
    ignored_duration("controller-start-interval"),
    ignored_duration("node-sync-period"),
    ignored_text("kube-api-content-type"),
    ignored_boolean("allocate-node-cidrs"),
    ignored_text("cidr-allocator-type"),
    ignored_text("external-cloud-volume-plugin"),
    ignored_boolean("profiling"),
    ignored_boolean("contention-profiling"),
    // A leader that misses its renew deadline exits, and its restart takes a moment.
    ignored_duration("leader-elect-recovery-deadline"),
    ignored_boolean("enable-leader-migration"),
    ignored_text("leader-migration-config"),
    ignored_text("webhooks"),
    ignored_text("webhook-bind-address"),
    Flag::integer("webhook-secure-port", "0", "").ignored(),
    ignored_text("webhook-cert-dir"),
    ignored_text("webhook-tls-cert-file"),
    ignored_text("webhook-tls-private-key-file"),
    ignored_text("webhook-tls-min-version"),
    ignored_text("webhook-tls-sni-cert-key"),
    ignored_text("webhook-tls-cipher-suites"),
    ignored_text("webhook-tls-curve-preferences"),
    ignored_boolean("webhook-disable-http2-serving"),
    ignored_boolean("logtostderr"),
    ignored_boolean("alsologtostderr"),
    ignored_boolean("add-dir-header"),
    ignored_boolean("one-output"),
    ignored_boolean("skip-headers"),
    ignored_boolean("skip-log-headers"),
    ignored_text("log-dir"),
    ignored_text("log-file"),
    ignored_text("log-file-max-size"),
    ignored_text("log-backtrace-at"),
    ignored_text("stderrthreshold"),
];
