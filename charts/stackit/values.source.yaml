# Added to ../library/values.source.yaml, which explains the format.

- key: stackit.projectId
  help: The project that holds the servers. The `stackit` values become the cloud-config.
  required: true
  schema: &uuid { pattern: "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$" }
- key: stackit.region
  help: The region, such as `eu01`.
  required: true
  schema: { minLength: 1 }
- key: stackit.networkId
  help: The network of the load balancers and their targets.
  required: true
  schema: *uuid
- key: stackit.routingTableId
  help: The routing table that gets the pods' routes. Needs `routes.clusterCidr`, and either `vpcId` or both `organizationId` and `areaId`.
- key: stackit.vpcId
  help: The VPC of that table.
- key: stackit.organizationId
  help: The organisation of that table, if it is in a network area.
- key: stackit.areaId
  help: The network area of that table.
- key: stackit.defaultNetwork
  help: The name or ID of the network whose addresses come first on a Node.
- key: stackit.healthCheck.useKubeProxy
  help: With `true` every load balancer probes kube-proxy, and with `false` none does. If it is not set, those of `Local` Services do.
  schema: { type: boolean }
- key: stackit.extraLabels
  help: Labels for every load balancer.
  schema: { type: object, additionalProperties: { type: string } }

- key: serviceAccountKey.content
  help: The service account key's JSON, usually given with `--set-file`. The chart keeps it in a Secret.
  default: ""
- key: serviceAccountKey.secretName
  help: An existing Secret that holds the key. For workload identity or a token, set their variables in `extraEnv` instead.
  default: ""
  schema: &name { pattern: "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$", maxLength: 253 }
- key: serviceAccountKey.secretKey
  help: The key's name in that Secret.
  default: sa_key.json
  schema: { pattern: "^[-._a-zA-Z0-9]+$" }

- key: remoteWrite.endpoint
  help: Where the load balancers push their metrics. Empty turns that off.
  default: ""
  schema: { pattern: "^(https?://\\S+)?$" }
- key: remoteWrite.user
  help: The user for that endpoint. The chart keeps it in a Secret.
  default: ""
- key: remoteWrite.password
  help: The password for that endpoint. The chart keeps it in a Secret.
  default: ""
- key: remoteWrite.secretName
  help: An existing Secret with the keys `username` and `password`, in place of the two above.
  default: ""
  schema: *name

- key: leaseName
  default: stackit-cloud-controller-manager
- key: metrics.plainPort
  default: 9090
