# Added to ../library/values.source.yaml, which explains the format.

- key: cloudstack.apiUrl
  help: The API endpoint, usually ending in `/client/api`. The `cloudstack` values become the cloud-config.
  required: true
  schema: { pattern: "^https?://\\S+$" }
- key: cloudstack.apiKey
  help: The API key.
  required: true
  schema: { minLength: 1 }
- key: cloudstack.secretKey
  help: The secret key.
  required: true
  schema: { minLength: 1 }
- key: cloudstack.projectId
  help: The project that holds the machines, if they are in one.
- key: cloudstack.zone
  help: The zone's name.
- key: cloudstack.region
  help: The region label of every Node. Unset means the zone's name.
- key: cloudstack.version
  help: The server's version, such as `4.22.0`, if the API key is not allowed to read it.
- key: cloudstack.sslNoVerify
  help: Accept any certificate from the endpoint.
  schema: { type: boolean }
- key: cloudstack.routeVpcId
  help: The VPC whose static routes lead to the pods. Needs `routes.clusterCidr`.
