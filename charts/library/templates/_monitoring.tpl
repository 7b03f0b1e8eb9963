{{/* What selects this release's series: the Prometheus Operator names the job after the Service. */}}
{{- define "ccm.series" -}}
job={{ print (include "ccm.name" .) "-metrics" | toJson }},namespace={{ toJson .Release.Namespace }}
{{- end }}

{{- define "ccm.serviceMonitor" -}}
{{- if .Values.metrics.serviceMonitor.enabled -}}
apiVersion: v1
kind: Service
{{ include "ccm.metadata" (dict "root" . "suffix" "-metrics") }}
spec:
  clusterIP: None
  selector:
    {{- include "ccm.selector" . | nindent 4 }}
  ports:
    - { name: https, port: {{ int .Values.securePort }}, targetPort: https }
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "ccm.metadata" (dict "root" . "labels" .Values.metrics.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "ccm.selector" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      # The controller signs its own certificate, as Kubernetes' controller manager does.
      tlsConfig: { insecureSkipVerify: true }
{{- end -}}
{{- end }}

{{/* The alerts of every provider. SERIES stands for the labels that select this release's series. */}}
{{- define "ccm.rules" -}}
{{`
- alert: CloudControllerHasNoLeader
  expr: absent(leader_election_master_status{SERIES} == 1)
  for: 5m
  labels: { severity: critical }
  annotations:
    summary: No replica leads, so new Nodes stay tainted and load balancers go stale. The check command says who has the Lease.
- alert: CloudControllerServiceNotReady
  expr: max by (name, reason) (ccm_service_not_ready_seconds{SERIES,reason!~"Provisioning|Deleting|Paused"}) > 300
  labels: { severity: warning }
  annotations:
    summary: "Service {{ $labels.name }} is not Ready: {{ $labels.reason }}. The command status {{ $labels.name }} has the remedy."
- alert: CloudControllerServiceHasNoPod
  expr: max by (name) (ccm_service_without_ready_pod{SERIES}) > 0
  for: 5m
  labels: { severity: warning }
  annotations:
    summary: Service {{ $labels.name }} has no ready pod, so its address does not answer. Check its selector, and the pods' readiness.
- alert: CloudControllerServicesPending
  expr: max by (name, reason) (ccm_service_not_ready_seconds{SERIES,reason=~"Provisioning|Deleting"}) > 900
  labels: { severity: warning }
  annotations:
    summary: Service {{ $labels.name }} is still {{ $labels.reason }}. The command status {{ $labels.name }} says what it waits for.
- alert: CloudControllerServicePaused
  expr: max by (name) (ccm_service_not_ready_seconds{SERIES,reason="Paused"}) > 3600
  labels: { severity: warning }
  annotations:
    summary: Service {{ $labels.name }} is still paused, so its load balancer does not follow the Nodes. Remove ccm.k8s.rs/paused.
- alert: CloudControllerNodeUninitialized
  expr: max by (name) (ccm_node_uninitialized_seconds{SERIES}) > 600
  labels: { severity: warning }
  annotations:
    summary: Node {{ $labels.name }} keeps its start-up taint. The command status node/{{ $labels.name }} says why.
- alert: CloudControllerCredentialsExpire
  expr: min(ccm_credentials_remaining_seconds{SERIES}) < 7 * 86400
  labels: { severity: warning }
  annotations:
    summary: The cloud's credentials expire in {{ $value | humanizeDuration }}. Put new ones into the cloud-config.
- alert: CloudControllerOrphans
  expr: max(ccm_orphans{SERIES,kind="marked"}) > 0
  for: 1h
  labels: { severity: warning }
  annotations:
    summary: The cloud holds resources of Services that are gone. The cleanup command lists them.
- alert: CloudControllerCloudCallsFail
  expr: >-
    sum(rate(ccm_cloud_requests_total{SERIES,code!~"2..|404|409"}[15m]))
    / sum(rate(ccm_cloud_requests_total{SERIES}[15m])) > 0.25
  for: 15m
  labels: { severity: warning }
  annotations:
    summary: Over a quarter of the calls to the cloud fail. The check command names the cause.
- alert: CloudControllerReconcilesFail
  expr: sum by (controller) (rate(ccm_reconcile_total{SERIES,result!~"ok|waiting"}[15m])) > 0
  for: 30m
  labels: { severity: warning }
  annotations:
    summary: A Node or Service keeps failing. Its Warning events say why.
- alert: CloudControllerConfigRefused
  expr: min(ccm_config_last_reload_successful{SERIES}) == 0
  for: 5m
  labels: { severity: warning }
  annotations:
    summary: A changed cloud-config was refused and the last good one is in use, until the next restart. The log says why.
- alert: CloudControllerKeepsNodes
  expr: sum by (result) (increase(ccm_node_deletions_total{SERIES,result!="deleted"}[15m])) > 0
  labels: { severity: warning }
  annotations:
    summary: The cloud says that a machine is gone, but its Node was not deleted. The Node's events say why.
`}}
{{- end }}

{{- define "ccm.alerts" -}}
{{- if .Values.metrics.alerts.enabled -}}
{{- $ours := include "ccm.series" . | toJson | trimPrefix "\"" | trimSuffix "\"" -}}
{{- $own := (include "ccm.provider" . | fromYaml).alerts | default list -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "ccm.metadata" (dict "root" . "labels" .Values.metrics.alerts.labels) }}
spec:
  groups:
    - name: cloud-controller-manager
      rules:
        {{- range concat (include "ccm.rules" . | fromYamlArray) $own }}
        - {{ toJson . | replace "SERIES" $ours }}
        {{- end }}
{{- end -}}
{{- end }}
