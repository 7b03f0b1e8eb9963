# The least that this chart installs with.
cloudConfig:
  secretName: cloud-config
kube-vip:
  enabled: false
