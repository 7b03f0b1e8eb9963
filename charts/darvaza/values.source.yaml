# Added to ../library/values.source.yaml, which explains the format.

- key: darvaza
  help: The cloud-config as values, with the inventory and the address pools. With no cloud-config at all, Nodes are initialised from what their kubelets report.
  default: {}
