apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata:
  name: ccm
  namespace: kube-system
spec:
  interval: 1h
  url: oci://registry.example/team/charts/ccm-cloudstack
  ref:
    tag: 0.3.0
  layerSelector:
    mediaType: application/vnd.cncf.helm.chart.content.v1.tar+gzip
    operation: copy
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: ccm
  namespace: kube-system
spec:
  interval: 1h
  chartRef:
    kind: OCIRepository
    name: ccm
  values:
    cloudConfig:
      secretName: cloud-config
