# The least that this chart installs with.
cloudConfig:
  secretName: cloud-config
serviceAccountKey:
  secretName: service-account-key
