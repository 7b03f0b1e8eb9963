{{/*
Everything that a provider's chart installs. The chart says what is its own by defining "ccm.provider" as YAML:

  cloudConfig   the cloud-config made from the chart's own values, if they are set
  missing       how to supply a cloud-config; left out when the provider can do without
  hostFile      a path on the host to use when there is no other cloud-config
  files         more files for /etc/ccm by name, each a `content`, or a `secretName` and `secretKey`
  args, env     more flags, as a list, and environment variables, as a map
  systemRules   more RBAC rules in kube-system
  alerts        more Prometheus rules
  kubeVipName, kubeVipEnv, kubeVipEnvValueFrom, kubeVipAffinity, kubeVipNeedsNoLeader, kubeVipTakesRequests
                defaults for kube-vip, in a chart that has its values
  name, replicas, clusterName, registry, leaseName, securePort
                defaults and overrides for the shared values

A value reaches a manifest only through toJson or b64enc, so it stays text whatever it holds.
Under `helm upgrade --reuse-values` a value that the older chart lacked is absent, so a new one must be read as optional.
*/}}
{{- define "ccm.manifests" -}}
{{- include "ccm.validate" . -}}
{{- range list "rbac" "secret" "deployment" "disruptionBudget" "serviceMonitor" "alerts" "dashboard" "kubeVip" "kubeVipPolicy" }}
{{- with include (print "ccm." .) $ | trim }}
---
{{ . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Refuses the combinations that a schema could refuse only with an obscure message. */}}
{{- define "ccm.validate" -}}
{{- $metrics := .Values.metrics -}}
{{- if not (or .Values.nodes.enabled .Values.loadBalancers.enabled) -}}
{{- fail "nodes.enabled and loadBalancers.enabled are both false, which leaves nothing to do: turn one on" -}}
{{- end -}}
{{- if and .Values.loadBalancers.ignoreClassless (not .Values.loadBalancers.class) -}}
{{- fail "loadBalancers.ignoreClassless would leave no Service to serve: also set loadBalancers.class" -}}
{{- end -}}
{{- if and (or $metrics.alerts.enabled $metrics.dashboard.enabled) (not $metrics.serviceMonitor.enabled) -}}
{{- fail "the alerts and the dashboard read what the ServiceMonitor scrapes: also set metrics.serviceMonitor.enabled=true" -}}
{{- end -}}
{{- if eq (int $metrics.plainPort) (int .Values.securePort) -}}
{{- fail "metrics.plainPort and securePort are the same: change one" -}}
{{- end -}}
{{- end }}
