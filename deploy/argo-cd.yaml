apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: ccm
  namespace: argocd
spec:
  project: default
  source:
    repoURL: registry.example/team/charts
    chart: ccm-cloudstack
    targetRevision: 0.3.0
    helm:
      valuesObject:
        cloudConfig:
          secretName: cloud-config
        # Argo CD cannot count the Nodes. Use 1 for a cluster of one.
        replicaCount: 2
  destination:
    server: https://kubernetes.default.svc
    namespace: kube-system
  syncPolicy:
    automated:
      prune: true
