# Added to ../library/values.source.yaml, which explains the format.

- key: cattle.url
  help: The Cattle API of the environment. The `cattle` values become the cloud-config.
  required: true
  schema: { pattern: "^https?://\\S+$" }
- key: cattle.accessKey
  help: An environment API key. Leave both keys unset for a server with access control off.
- key: cattle.secretKey
  help: The secret of that API key.
- key: cattle.metadataUrl
  help: The metadata service. Unset means the controller's default, and empty turns it off.
  schema: { pattern: "^(https?://\\S+)?$" }
